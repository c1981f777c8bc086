"""Exclusive access to a run directory. The lock is released when the process ends."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from stallscope.reports.schema.report import Report
from stallscope.reports.store import paths
from stallscope.reports.store.atomic import write_json
from stallscope.reports.store.plan import Plan
from stallscope.reports.store.run_directory import (
    DEFAULT_RUNS_DIRECTORY,
    RunDirectory,
    reserve_directory,
)
from stallscope.scenarios.errors import InputError

_PLAN_PREFIX = b'{"target":'


def lock_run(directory: RunDirectory) -> AbstractContextManager[object]:
    """Raises `InputError` if another process holds the lock."""
    has_plan = directory.plan_path.exists()
    return _lock_file(directory.plan_path if has_plan else directory.path / paths.LOCK_FILE)


@contextmanager
def _lock_file(path: Path) -> Iterator[BinaryIO]:
    # NFS grants an exclusive lock only on a file that is open for writing.
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{path.parent} is in use by a run that is still going") from None
        except OSError as error:
            # Lustre without its flock option, or NFS without its lock service.
            if error.errno not in (errno.ENOSYS, errno.ENOLCK):
                raise
        yield file


@contextmanager
def create_planned_run(out: Path | None, plan: Plan, report: Report) -> Iterator[RunDirectory]:
    """Yields the locked directory. It appears with its plan and report, so it can be resumed."""
    path = out.expanduser() if out else None
    with ExitStack() as locks:
        if path and path.exists():
            _initialize_run(RunDirectory(path), plan, report, locks)
            yield RunDirectory(path)
            return
        parent = path.parent if path else DEFAULT_RUNS_DIRECTORY
        temporary_path = parent / f".stallscope-{os.urandom(4).hex()}.part"
        temporary_path.mkdir(parents=True)
        try:
            _initialize_run(RunDirectory(temporary_path), plan, report, locks)
            path = reserve_directory(out, temporary_path.rename)
        finally:
            shutil.rmtree(temporary_path, ignore_errors=True)
        yield RunDirectory(path)


def _initialize_run(directory: RunDirectory, plan: Plan, report: Report, locks: ExitStack) -> None:
    """The directory counts as unused until report.json exists."""
    plan_file = locks.enter_context(_lock_file(directory.plan_path))
    RunDirectory.require_unused(directory.path)
    plan_file.seek(0)
    if plan_file.read(len(_PLAN_PREFIX)) not in (b"", _PLAN_PREFIX):
        raise InputError(
            f"--out: {directory.path} already holds a {paths.PLAN_FILE} that is not ours"
        )
    plan_file.truncate(0)
    plan_file.write(plan.serialize().encode())
    plan_file.flush()
    os.fsync(plan_file.fileno())
    write_json(directory.report_path, report)
    directory.cases_path.mkdir()
