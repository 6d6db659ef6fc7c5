"""Runs nft, and its kin, in the calling thread's network namespace. The functions block."""

import json
import subprocess
from typing import Any

from dsec.errors import Error
from dsec_fs import programs


class NetworkFailed(Error):
    """The host refused a step of making a sandbox's network."""


def run(program: str, *arguments: str, text: str = "") -> str:
    done = subprocess.run(
        [programs.find(program), *arguments],
        input=text,
        capture_output=True,
        errors="surrogateescape",
        check=False,
    )
    if done.returncode:
        raise NetworkFailed(f"{program} refused: {' '.join(done.stderr.replace('^', '').split())[:400]}")
    return done.stdout


def apply(script: str) -> None:
    """All of it, or none."""
    run("nft", "-f", "-", text=script)


def command(*commands: object) -> None:
    """As `apply`, in JSON: for names that are not ours, and may hold anything."""
    run("nft", "--json", "-f", "-", text=json.dumps({"nftables": commands}))


def listing(what: str, *options: str) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = json.loads(run("nft", "--json", *options, f"list {what}"))["nftables"]
    return found
