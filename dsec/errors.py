"""Failures of the platform. What a command does, however badly, is a result and never one of these."""

from typing import Literal

Cause = Literal["guest", "platform", "expired"]


class Error(Exception):
    """The base of every failure of dsec. Its first line is meant for the user and names the cause."""


class InvalidSpec(Error, ValueError):
    """A field or an argument is unknown, malformed or past a limit. Nothing was started."""


class ImageNotFound(Error):
    """The name is neither in the store nor in the registry."""


class BuildFailed(Error):
    """A Dockerfile is malformed, or a step of it failed. The end of its output follows the first line."""


class BootFailed(Error):
    """A disk did not boot. The end of its console follows the first line."""

    def __init__(self, message: str, screenshot: bytes | None = None) -> None:
        super().__init__(message)
        self.screenshot = screenshot
        """A PNG, unless the VM was gone."""


class NoAgent(Error):
    """The request needs dsec's agent, and the guest does not run it."""


class SandboxNotFound(Error):
    """No sandbox has this id, or it was closed."""


class BackendUnavailable(Error):
    """This host cannot run the backend, or give the isolation, that was asked for."""


class NoCapacity(Error):
    """There is no room for the request now. It may succeed later."""


class NotAllowed(Error):
    """The caller may not do this."""


class Fenced(NotAllowed):
    """A later `create` has taken over the key that this handle came from."""


class TrajectoryDiverged(Error):
    """A replay made another request than the one that is logged at that step. Nothing was run."""


class JobNotFound(Error):
    """No job has this name, or it was deleted."""


class Unreachable(Error):
    """No node answered in time."""


class SandboxLost(Error):
    """The sandbox is known to be gone or hurt, and will answer no more requests."""

    def __init__(self, message: str, cause: Cause = "platform") -> None:
        super().__init__(message)
        self.cause: Cause = cause

    def __reduce__(self) -> tuple[type["SandboxLost"], tuple[str, Cause]]:
        return type(self), (str(self), self.cause)
