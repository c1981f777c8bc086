"""Reads users' files within stated limits."""

import json
import os
from pathlib import Path
from typing import Any

from stallscope.scenarios.errors import InputError

MAX_CONFIG_BYTES = 4 * 1024 * 1024


def expand_user_path(path: str) -> Path:
    # Unlike Path.expanduser, this leaves an unknown ~user to fail as a missing file.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def path_exists(path: Path) -> bool:
    """Unlike `Path.exists`, false for a name that is too long or a directory without permission."""
    return os.path.lexists(path)


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{str(path)!r}: {error}") from None
    if len(content) > limit:
        raise InputError(f"{path}: larger than the limit of {limit // 1024:,} KiB")
    return content


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(read_bytes(path, MAX_CONFIG_BYTES))
    except RecursionError:
        raise InputError(f"{path}: nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path}: expected a JSON object")
    return document
