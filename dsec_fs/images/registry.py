"""Where a name is fetched from, and fetching it patiently."""

import ipaddress
import json
import os
import random
import re
import time
from dataclasses import dataclass

from dsec.errors import ImageNotFound, InvalidSpec, NotAllowed
from dsec.logins import DOCKER_HUB, host_of
from dsec_fs.images.errors import ProgramFailed, Throttled
from dsec_fs.images.oci import copy_image
from dsec_fs.images.tools import Job
from dsec_fs.store import canonical_name
from dsec_fs.store.reach import Reach, covers

THROTTLED_PAUSES = (2, 5, 15, 30, 60, 120, 300, 600, 900, 1800)
"""Seconds between tries while a registry answers 429. Docker Hub counts pulls by the hour."""
FLAKY_PAUSES = (1, 4, 15)
STALL_SECONDS = 180

_THROTTLED = re.compile(r"too ?many ?requests|status(?: code)?[a-z ]*:? 429\b", re.I)
_FLAKY = re.compile(
    r"status(?: code)?[a-z ]*:? 50[0234]\b|connection reset|unexpected EOF|timed out after", re.I
)
_UNKNOWN = re.compile(
    r"manifest unknown|name unknown|(?<!file )not found|access to the resource is denied", re.I
)


@dataclass(frozen=True)
class Reference:
    host: str
    path: str
    """With its tag or digest."""
    plain_http: bool

    def __str__(self) -> str:
        return f"docker://{self.host}/{self.path}"


def default_registry() -> str:
    """Empty if unknown names are not to be fetched."""
    return os.environ.get("DSEC_REGISTRY", DOCKER_HUB).strip()


def locate(name: str) -> list[Reference]:
    """The places to try for a name, in order."""
    path = canonical_name(name)
    if first := host_of(name):
        if not path.startswith(f"{first}/"):
            return [Reference(DOCKER_HUB, path, plain_http=False)]
        plain = _is_loopback(first) or default_registry().split("/")[:3] == ["http:", "", first]
        return [Reference(first, path.removeprefix(f"{first}/"), plain)]
    registry = default_registry() or DOCKER_HUB
    found = re.fullmatch(r"(?:(https?|docker)://)?([\w.-]+(?::\d+)?)((?:/[\w.-]+)*?)(?:/v2)?/*", registry)
    if not found:
        raise InvalidSpec("DSEC_REGISTRY is not of the form [http://]HOST[:PORT][/PREFIX]")
    scheme, host, prefix = found.groups()
    # A mirror of Docker Hub keeps `debian` under `library/`.
    paths = [path] if "/" in path or host == DOCKER_HUB else [path, f"library/{path}"]
    plain = scheme == "http" or _is_loopback(host)
    return [Reference(host, f"{prefix}/{each}"[1:], plain) for each in paths]


def _is_loopback(host: str) -> bool:
    """Docker too talks to these without TLS."""
    name = host.partition(":")[0]
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def lends_credentials(reach: Reach, reference: Reference) -> bool:
    """Whether the host's credentials may be shown. Raises `NotAllowed` if the place may not be asked at all."""
    # On Docker Hub, `debian` is short for `library/debian`.
    short = reference.host == DOCKER_HUB and "/" not in reference.path
    image = reference.host, "library/" * short + reference.path
    if covers(reach.credentials, *image):
        return True
    usual = [locate("a")[0]] if default_registry() else []
    places = [*reach.registries, *(f"{each.host.lower()}/{each.path}".rpartition("/")[0] for each in usual)]
    if not covers(places, *image):
        raise NotAllowed(
            f"this project may not fetch {reference}; an administrator can import it, "
            "or add its registry to `registries` in the node's settings"
        )
    return False


def pull(job: Job, name: str, blobs: os.PathLike[str]) -> None:
    """As `copy_image`, from a registry."""
    references = locate(name)
    for reference in references:
        try:
            return _pull(job, reference, blobs)
        except ProgramFailed as error:
            if not _UNKNOWN.search(error.output):
                raise
            hint = (
                "; if it is private, run `docker login` or `skopeo login`" if "denied" in error.output else ""
            )
    raise ImageNotFound(f"the registry {references[0].host} has no image {references[0].path}{hint}")


def _pull(job: Job, reference: Reference, blobs: os.PathLike[str]) -> None:
    options = ["--src-tls-verify=false"] if reference.plain_http else []
    lends = lends_credentials(job.reach, reference)
    if login := job.logins.get(host := reference.host.lower()):
        (file := job.folder / "auth.json").write_text(json.dumps({"auths": {host: {"auth": login}}}))
        options.append(f"--src-authfile={file}")
    elif not lends:
        options.append("--src-no-creds")
    schedules = {_THROTTLED: iter(THROTTLED_PAUSES), _FLAKY: iter(FLAKY_PAUSES)}
    while True:
        try:
            return copy_image(job, str(reference), blobs, *options, stall_seconds=STALL_SECONDS)
        except ProgramFailed as error:
            pauses = next((each for sign, each in schedules.items() if sign.search(error.output)), iter(()))
            if (pause := next(pauses, None)) is None:
                if _THROTTLED.search(error.output):
                    raise Throttled(
                        f"{reference.host} keeps answering 429 (too many requests); try later"
                    ) from error
                raise
        until = time.monotonic() + pause * random.uniform(1, 1.25)
        while (left := until - time.monotonic()) > 0:
            job.progress("waiting for the registry", 0, None)
            time.sleep(min(left, 0.2))
