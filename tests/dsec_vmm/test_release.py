"""Fetching Firecracker, from a server on loopback that has the real programs."""

import contextlib
import dataclasses
import functools
import hashlib
import http.server
import shutil
import subprocess
import tarfile
import threading

import pytest

import dsec
from dsec_vmm.backends.vm.firecracker import Firecracker
from dsec_vmm.backends.vm.release import Release, install, kept_in


@pytest.fixture
def release(tmp_path, monkeypatch):
    archive = tmp_path / "firecracker.tgz"
    with tarfile.open(archive, "w:gz", compresslevel=1, dereference=True) as tar:
        for name in ("firecracker", "jailer"):
            tar.add(shutil.which(name), f"release-v1-x86_64/{name}-v1-x86_64")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server, contextlib.ExitStack() as stack:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        stack.callback(server.shutdown)
        url = f"http://127.0.0.1:{server.server_port}/{archive.name}"
        yield Release("v1", url, hashlib.sha256(archive.read_bytes()).hexdigest())


def test_the_release_is_fetched_once_and_runs(release, tmp_path):
    assert install(tmp_path, release) == "v1"
    firecracker, jailer = sorted(kept_in(tmp_path, "v1").iterdir())
    assert subprocess.check_output([firecracker, "--version"]).startswith(b"Firecracker v")
    assert subprocess.check_output([jailer, "--version"]).startswith(b"Jailer v")
    (tmp_path / "firecracker.tgz").unlink()
    assert install(tmp_path, release) == "v1"


def test_another_hash_or_a_missing_file_is_refused_and_nothing_is_kept(release, tmp_path):
    with pytest.raises(dsec.BackendUnavailable, match="SHA-256"):
        install(tmp_path, dataclasses.replace(release, sha256="0" * 64))
    with pytest.raises(dsec.BackendUnavailable, match="404"):
        install(tmp_path, dataclasses.replace(release, url=f"{release.url}.gone"))
    assert [file.name for file in tmp_path.iterdir()] == ["firecracker.tgz"]


def test_programs_on_path_come_first_and_the_old_version_is_kept(release, tmp_path):
    old = kept_in(tmp_path, install(tmp_path, release))
    shutil.copy(old / "firecracker", tmp_path)
    with pytest.raises(dsec.BackendUnavailable, match="jailer"):
        install(tmp_path, release)
    shutil.copy(old / "jailer", tmp_path)
    monitor = Firecracker(tmp_path)
    assert subprocess.check_output([old / "firecracker", "--version"], text=True).startswith(
        f"{monitor.version}\n"
    )
    assert [monitor.has_version(name) for name in (monitor.version, "Firecracker v1", "Firecracker v0")] == [
        True,
        True,
        False,
    ]
