"""Errors of a server target that its callers handle."""

from stallscope.harness.errors import TargetError


class ServerStartError(TargetError):
    """A `--serve` command did not become ready. `log` is its whole output, redacted."""

    def __init__(self, message: str, log: str) -> None:
        super().__init__(message)
        self.log = log
