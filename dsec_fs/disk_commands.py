"""What `dsec-fs` has for bootable disks: the options of `import`, and `add-agent`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from dsec.errors import InvalidSpec
from dsec.units import parse_duration

F = TypeVar("F", bound=Callable[..., Any])

_LONGEST_BOOT = 3600


def _timeout(_context: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    seconds = None if text is None else parse_duration(text, "--boot-timeout")
    if seconds is not None and not 0 < seconds <= _LONGEST_BOOT:
        raise InvalidSpec("--boot-timeout: give more than 0 s, and at most 1h")
    return seconds


def disk_options(command: F) -> F:
    """All but `--disk` are fields of `Boot`, and None unless they are given."""
    options = [
        click.option("--disk", is_flag=True, help="SOURCE is a bootable disk: raw, qcow2, vmdk, vhdx…"),
        click.option(
            "--firmware",
            type=click.Choice(["bios", "uefi"], case_sensitive=False),
            help="What boots the disk. Default: by its partitions.",
        ),
        click.option(
            "--agent/--no-agent",
            default=None,
            help="Whether the disk starts the agent. Default: if it holds it.",
        ),
        click.option(
            "--virtio/--no-virtio", default=None, help="Without, the disk gets SATA and an e1000e card."
        ),
        click.option("--ready", metavar="TEXT", help="With no agent, the console text that ends its boot."),
        click.option(
            "--boot-timeout",
            "timeout",
            metavar="TIME",
            callback=_timeout,
            help="How long the disk may take to boot. Default: 5m.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command("add-agent")
@click.argument("root", type=click.Path(exists=True, file_okay=False, path_type=Path))
def add_agent(root: Path) -> None:
    """Put the guest agent, and a systemd unit that starts it, into the root of a Linux system."""
    from dsec_fs.images import guest_agent

    for path in guest_agent.add_agent(root):
        click.echo(path)
