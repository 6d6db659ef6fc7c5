import subprocess
from pathlib import Path

import pytest

from tests.dsec_vmm.agent.harness import dialler, open_guest, start_agent

SOURCES = Path(__file__).parents[3] / "native/agent"


@pytest.fixture(scope="session")
def sanitized_agent(tmp_path_factory):
    binary = tmp_path_factory.mktemp("agent") / "agent"
    sources = [
        *(set(SOURCES.glob("*.c")) - set(SOURCES.glob("vm*.c"))),
        Path(__file__).with_name("fake_vm.c"),
    ]
    flags = ["-std=gnu11", "-D_GNU_SOURCE", "-g", "-Wall", "-Wextra", "-Werror", f"-I{SOURCES}"]
    sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run(
        ["cc", *flags, *sanitizers, "-static-libasan", "-static-libubsan", "-o", binary, *sources], check=True
    )
    return binary


@pytest.fixture
def address(sanitized_agent):
    with start_agent(sanitized_agent) as address:
        yield address


@pytest.fixture
async def box(address):
    async with open_guest(dialler(address)) as guest:
        yield guest


@pytest.fixture
def patience():
    return 1.0
