"""One more test on real Firecracker is in tests/integration/test_lifecycle.py, where it shares a VM."""

import gc
import subprocess
import sys
import types

import pytest
import trio

import dsec
import dsec_vmm


def python(code):
    preamble = "import sys, types, dsec_vmm\nbox = types.SimpleNamespace(backend='fullvm')\n"
    attempt = "try: dsec_vmm.open_firecracker_api(box).__enter__()\nexcept Exception as error: print(error)\n"
    return subprocess.check_output(
        [sys.executable, "-c", preamble + code.replace("TRY\n", attempt)], text=True
    )


def test_the_librarys_package_is_never_run():
    said = python("TRY\nprint(sorted(name for name in sys.modules if name.startswith('firecracker')))")
    assert said.splitlines()[1:] == ["['firecracker.api', 'firecracker.exceptions']"]


@pytest.mark.parametrize("missing", ["firecracker", "requests_unixsocket"])
def test_without_the_extra_the_error_names_it(missing):
    assert "the extra `firecracker`" in python(f"sys.modules[{missing!r}] = None\nTRY\n")


def test_another_backend_is_refused_by_name():
    box = types.SimpleNamespace(backend="container")
    with pytest.raises(dsec.InvalidSpec, match="is a container"), dsec_vmm.open_firecracker_api(box):
        pass


@pytest.mark.kvm
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning")  # the library drops a socket that failed to connect
async def test_the_api_drives_the_vm_and_ends_with_its_firecracker(prebuilt_home):
    spec = dsec.Spec("dsec/base", backend="microvm", memory="256M", disk="256M")
    async with dsec_vmm.open_host() as host, host.open_sandbox(spec) as vm:
        with dsec_vmm.open_firecracker_api(vm) as api:
            from firecracker.exceptions import APIError

            for wanted, shown in ("Paused", "Paused"), ("Resumed", "Running"):
                await trio.to_thread.run_sync(lambda state: api.vm.patch(state=state), wanted)
                assert (await trio.to_thread.run_sync(api.describe.get)).json()["state"] == shown
            for number in range(12):  # more paths than Firecracker takes connections
                with pytest.raises(APIError, match="API fault"):
                    await trio.to_thread.run_sync(lambda id: api.drive.patch(drive_id=id), f"no{number}")
            assert (await vm.exec(["echo", "up"])).stdout == b"up\n"
            await vm.pause()
            with pytest.raises(APIError):
                await trio.to_thread.run_sync(api.describe.get)
        with pytest.raises(dsec.Error, match="paused"), dsec_vmm.open_firecracker_api(vm):
            pass
        await vm.resume()
        with dsec_vmm.open_firecracker_api(vm) as api:
            assert (await trio.to_thread.run_sync(api.machine_config.get)).json()["mem_size_mib"] == 256
        with dsec_vmm.open_firecracker_api(vm), pytest.raises(APIError):
            await trio.to_thread.run_sync(api.describe.get)  # the one whose block has ended
    gc.collect()
