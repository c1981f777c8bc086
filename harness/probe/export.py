"""Copies the probe to a directory, for a server that the user starts."""

import os
import shutil
from pathlib import Path

from stallscope.harness.probe.installation import PAYLOAD_DIRECTORY
from stallscope.scenarios.errors import InputError

_PACKAGE_NAME = "stallscope_probe"


def write_probe(directory: Path) -> Path:
    """Writes or updates the probe in `directory`, and returns its absolute path."""
    directory = directory.expanduser().absolute()
    if os.pathsep in str(directory):
        raise InputError(f"DIR: {directory} contains '{os.pathsep}', which separates PYTHONPATH")
    try:
        for path in (directory / "sitecustomize.py", directory / "sitecustomize/__init__.py"):
            if path.exists() and _PACKAGE_NAME.encode() not in path.read_bytes():
                raise InputError(
                    f"DIR: {path} is not the probe's. Use another directory, and put it first on "
                    "PYTHONPATH; the probe then runs that file too"
                )
        (directory / _PACKAGE_NAME).mkdir(parents=True, exist_ok=True)
        # The entry point comes last, so that a server never finds it without the package.
        payload = Path(PAYLOAD_DIRECTORY)
        for source in (*payload.glob(f"{_PACKAGE_NAME}/*.py"), payload / "sitecustomize.py"):
            shutil.copyfile(source, directory / source.relative_to(payload))
    except OSError as error:
        raise InputError(f"DIR: cannot write the probe to {directory}: {error}") from None
    return directory
