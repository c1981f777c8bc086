"""Creates, reads and writes a run directory."""

import errno
import hashlib
import itertools
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from stallscope.reports.redaction.text import redact, redact_id
from stallscope.reports.renderers import views
from stallscope.reports.renderers.registry import RENDERERS, render_all
from stallscope.reports.schema.report import SCHEMA_VERSION, CaseReport, Report
from stallscope.reports.store import paths
from stallscope.reports.store.atomic import write_atomically, write_json
from stallscope.reports.store.case_directory import CaseDirectory
from stallscope.scenarios.errors import InputError
from stallscope.scenarios.files import read_bytes

DEFAULT_RUNS_DIRECTORY = Path("runs")
MAX_REPORT_BYTES = 256 * 2**20
_MAX_CASES_WITH_EVIDENCE = 200
_SAFE_FILE_NAME = re.compile(r"\w[\w.-]{0,199}", re.A)


def reserve_directory(out: Path | None, create: Callable[[Path], object]) -> Path:
    """Returns `out`, or the first free name under runs/. `create` must fail on a used path."""
    path = first_path = (
        out.expanduser() if out else DEFAULT_RUNS_DIRECTORY / time.strftime("%Y%m%d-%H%M%S")
    )
    suffixes = itertools.count(2)
    while True:
        try:
            create(path)
            return path
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            if out:
                raise InputError(f"--out: another run has just taken {out}") from None
            path = first_path.with_name(f"{first_path.name}-{next(suffixes)}")


def save_startup_log(out: Path | None, log: str) -> Path:
    """Saves the log of a server that failed to start. `out` stays usable for another run."""
    directory = (out or DEFAULT_RUNS_DIRECTORY).expanduser()
    directory.mkdir(parents=True, exist_ok=True)
    path, suffixes = directory / paths.SERVER_LOG_FILE, itertools.count(2)
    while path.exists():
        path = (directory / paths.SERVER_LOG_FILE).with_suffix(f".{next(suffixes)}.log")
    write_atomically(path, redact(log))
    return path


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @classmethod
    def require_unused(cls, out: Path | None) -> None:
        """Raises what `create` would raise, without creating anything."""
        path = (out or DEFAULT_RUNS_DIRECTORY).expanduser().absolute()
        try:
            run_names = (paths.REPORT_FILE, paths.CASES_DIRECTORY)
            if out and any((path / name).exists() for name in run_names):
                raise InputError(f"--out: {out} already holds a run, which is never overwritten")
            rendered_names = (name for name in RENDERERS if (path / name).exists())
            if out and (name := next(rendered_names, None)):
                raise InputError(f"--out: {out} already holds {name}")
            ancestor = next(parent for parent in (path, *path.parents) if parent.exists())
            tempfile.TemporaryFile(dir=ancestor).close()
        except OSError as error:
            raise InputError(
                f"--out: cannot write to {out or DEFAULT_RUNS_DIRECTORY}: {error.strerror}"
            ) from None

    @classmethod
    def create(cls, out: Path | None) -> Self:
        """Creating `cases` is atomic, so concurrent runs never share a directory."""
        cls.require_unused(out)
        return cls(reserve_directory(out, lambda path: cls(path).cases_path.mkdir(parents=True)))

    @classmethod
    def open(cls, path: Path) -> Self:
        """`path` is the directory, or the report.json in it."""
        path = path.expanduser()
        directory = cls(path.parent if path.name == paths.REPORT_FILE else path)
        if not directory.report_path.is_file():
            raise InputError(f"{path}: not a run directory, as it has no {paths.REPORT_FILE}")
        return directory

    @property
    def report_path(self) -> Path:
        return self.path / paths.REPORT_FILE

    @property
    def markdown_path(self) -> Path:
        return self.path / paths.MARKDOWN_FILE

    @property
    def plan_path(self) -> Path:
        return self.path / paths.PLAN_FILE

    @property
    def cases_path(self) -> Path:
        return self.path / paths.CASES_DIRECTORY

    def get_case_directory(self, case_id: str) -> Path:
        """`case_id` may be any text, such as a test's name. The path stays inside the run."""
        if not _SAFE_FILE_NAME.fullmatch(case_id):
            case_id = redact_id(case_id)
            digest = hashlib.sha256(case_id.encode()).hexdigest()[:8]
            case_id = re.sub(r"\W+", "-", case_id, flags=re.A)[-100:].strip("-") + f"_{digest}"
        return self.cases_path / case_id

    def open_case(self, case_id: str) -> CaseDirectory:
        return CaseDirectory(self.get_case_directory(case_id))

    def load_saved_cases(self) -> Iterator[CaseReport]:
        """Yields every case.json, including those that other processes wrote."""
        for path in sorted(self.cases_path.glob("*/")):
            if case := CaseDirectory(path).load_case():
                yield case

    def read_report(self) -> Report:
        path = self.report_path
        try:
            return Report.from_saved(read_bytes(path, MAX_REPORT_BYTES))
        except ValidationError as error:
            detail = error.errors()[0]
            if detail["loc"] == ("schema_version",):
                raise InputError(
                    f"{path}: format {str(detail['input'])[:20]} is not supported by this version, "
                    f"which reads format {SCHEMA_VERSION}; upgrade stallscope"
                ) from None
            field = ".".join(map(str, detail["loc"])) or "the file"
            hint = ", or from a newer stallscope" * (detail["type"] == "literal_error")
            raise InputError(f"{path} is damaged{hint}: {field[:200]}: {detail['msg']}") from None

    def save_report(self, report: Report) -> None:
        write_json(self.report_path, self._limit_evidence(report))
        self.render_report(report)

    def render_report(self, report: Report) -> None:
        for name, text in render_all(report).items():
            write_atomically(self.path / name, text, durable=False)

    def _limit_evidence(self, report: Report) -> Report:
        """When thousands of cases fail, most keep their evidence only in their case.json."""
        excess = [case for case in report.cases if case.evidence][_MAX_CASES_WITH_EVIDENCE:]
        if not excess:
            return report
        detailed = views.select_detailed_cases(views.find_problems(report))
        omitted_ids = {case.id for case in excess if self.open_case(case.id).has_case}
        omitted_ids -= {case.id for case in detailed}
        cases = [
            case.model_copy(update={"evidence": None}) if case.id in omitted_ids else case
            for case in report.cases
        ]
        return report.model_copy(update={"cases": cases})
