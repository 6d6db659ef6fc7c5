"""Finds Firecracker and its jailer: on PATH, or else in the official release, which is checked by its hash."""

import hashlib
import io
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
import urllib.parse
import urllib.request
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from dsec.errors import BackendUnavailable

_PROGRAMS = ("firecracker", "jailer")
_MAX_ARCHIVE = 64 << 20


@dataclass(frozen=True)
class Release:
    version: str
    url: str
    sha256: str


OFFICIAL = Release(
    "v1.12.1",
    "https://github.com/firecracker-microvm/firecracker/releases/download/v1.12.1/firecracker-v1.12.1-x86_64.tgz",
    "0a75e67ef6e4c540a2cf248b06822b0be9820cbba9fe19f9e0321200fe76ff6b",
)


def kept_in(folder: Path, version: str) -> Path:
    return folder / f"firecracker-{urllib.parse.quote(version, safe='')}"


def install(folder: Path, release: Release = OFFICIAL) -> str:
    """Returns the version to use. Each version's programs are kept for good, for the saves that need them."""
    firecracker, jailer = map(shutil.which, _PROGRAMS)
    if firecracker and not jailer:
        raise BackendUnavailable(f"{firecracker} needs `jailer`, from the same release, on PATH too")
    version = _version_of(firecracker) if firecracker else release.version
    if not (target := kept_in(folder, version)).exists():
        if firecracker and jailer:
            _keep([Path(firecracker).read_bytes(), Path(jailer).read_bytes()], target)
        else:
            _keep(_unpack(_download(release), version), target)
    return version


def _version_of(program: str) -> str:
    banner = subprocess.run([program, "--version"], capture_output=True, text=True, check=False).stdout
    if not (found := re.match(r"Firecracker (\S+)", banner)):
        raise BackendUnavailable(f"{program} does not say which Firecracker it is")
    return found[1]


def _download(release: Release) -> bytes:
    try:
        with urllib.request.urlopen(release.url, timeout=30) as response:
            archive: bytes = response.read(_MAX_ARCHIVE)
    except (OSError, HTTPException) as error:
        raise BackendUnavailable(
            f"firecracker and jailer are not on PATH, and {release.url} cannot be fetched: {error}"
        ) from None
    if (found := hashlib.sha256(archive).hexdigest()) != release.sha256:
        raise BackendUnavailable(f"{release.url} has the SHA-256 {found}, not {release.sha256}")
    return archive


def _unpack(archive: bytes, version: str) -> list[bytes]:
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        members = (tar.extractfile(f"release-{version}-x86_64/{name}-{version}-x86_64") for name in _PROGRAMS)
        return [member.read() for member in members if member]


def _keep(programs: list[bytes], target: Path) -> None:
    with tempfile.TemporaryDirectory(dir=target.parent) as work:
        for name, program in zip(_PROGRAMS, programs, strict=True):
            with open(f"{work}/{name}", "wb") as file:
                file.write(program)
                file.flush()
                os.fchmod(file.fileno(), 0o755)
                os.fsync(file.fileno())
        try:
            os.rename(work, target)
        except OSError:
            if not target.exists():  # else another process was quicker
                raise
