"""What the tests of real sandboxes share."""

import pytest

VMS = ["fullvm", pytest.param("microvm", marks=pytest.mark.kvm)]

on_vms = pytest.mark.parametrize("backend", VMS, indirect=True)


def processes_of(box):
    return box._life.cell.cgroup.processes()


async def output(box, command):
    result = await box.exec(command)
    assert result.exit_code == 0, result
    return result.text.strip()
