"""What can go wrong with an import, apart from the store."""

from dsec.errors import Error


class ImportFailed(Error):
    """The source could not be fetched or converted. The store is as it was."""


class Throttled(ImportFailed):
    """A registry went on answering 429 for as long as dsec waits."""


class ProgramFailed(ImportFailed):
    def __init__(self, message: str, output: str) -> None:
        super().__init__(message)
        self.output = output

    def __reduce__(self) -> tuple[type["ProgramFailed"], tuple[str, str]]:
        return type(self), (str(self), self.output)
