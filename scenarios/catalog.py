"""The built-in scenario files."""

from functools import cache
from pathlib import Path

_BUILT_IN_DIRECTORY = Path(__file__).parent / "builtin"
DEFAULT_SUITE = "default"
SUITES = {
    "nightly": "Every preset, edge lengths, mixed batches, a sweep, and growth to 256K",
    "nightly-server": "For a server: 4K, 64K and 256K, edge lengths, traces and output checks",
}
"""Each is a directory of scenarios."""


@cache
def _list_files(directory: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted((_BUILT_IN_DIRECTORY / directory).glob("*.yaml"))}


def list_reproductions() -> dict[str, Path]:
    """One scenario for each fault, with the fault's name."""
    return _list_files("reproductions")


def list_hybrid_reproductions() -> dict[str, Path]:
    """Scenarios that plant one of the faults in a model with recurrent layers."""
    return _list_files("reproductions/hybrid")


def expand_suite(source: str) -> list[str]:
    """The scenario names of the suite `source`, or `[source]` if it is not a suite."""
    return list(_list_files(source)) if source in SUITES else [source]


def list_built_in() -> dict[str, Path]:
    suite_files = {name: path for suite in SUITES for name, path in _list_files(suite).items()}
    return _list_files(".") | suite_files | list_reproductions() | list_hybrid_reproductions()
