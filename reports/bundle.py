"""Packs a run as a zip within GitHub's attachment limit. Unpacked, it is a run directory."""

import io
import stat
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from stallscope.reports.renderers import views
from stallscope.reports.renderers.issue import Reproduction, render_issue_body
from stallscope.reports.renderers.registry import render_all
from stallscope.reports.schema.report import CaseReport, Report
from stallscope.reports.store import paths
from stallscope.reports.store.atomic import write_atomically
from stallscope.reports.store.plan import Plan
from stallscope.reports.store.run_directory import MAX_REPORT_BYTES, RunDirectory
from stallscope.scenarios.cases import Case
from stallscope.scenarios.errors import InputError
from stallscope.scenarios.serializer import serialize_scenario

MAX_BUNDLE_BYTES = 24_000_000
OMITTED_LIST_FILE = "left-out.txt"
_ZIP_COMMENT = b"stallscope bundle"
# Only files that stallscope wrote are redacted. A user may keep any others in the directory.
_CASE_FILES = (
    paths.REPRODUCER_FILE,
    paths.MINIMAL_SCENARIO_FILE,
    paths.SCENARIO_FILE,
    paths.CASE_FILE,
    paths.TIMELINE_FILE,
    paths.SERVER_LOG_FILE,
)
_ENTRY_OVERHEAD_BYTES = 200
_MAX_LISTED_NAMES = 1000


@dataclass(frozen=True)
class Bundle:
    path: Path
    issue_path: Path
    omitted_files: list[str]


def write_bundle(directory: RunDirectory, out: Path | None = None) -> Bundle:
    report = directory.read_report()
    path = (out or directory.path / paths.BUNDLE_FILE).expanduser()
    _require_replaceable(path)
    overview = views.build_overview(report)
    plan = Plan.load(directory) if _is_regular_file(directory, directory.plan_path) else None
    planned_cases = (
        {planned.case.id: planned.case for planned in plan.planned_cases} if plan else {}
    )
    reproductions = [
        _build_reproduction(directory, report, case, planned_cases.get(case.id))
        for case in overview.detailed
    ]
    body = render_issue_body(overview, reproductions[: len(overview.problems)])

    archive = _BoundedArchive(directory)
    archive.add_content("issue.md", body.encode())
    for reproduction in reproductions:
        if reproduction.script:
            archive.add_file(directory.path / reproduction.script)
        if reproduction.scenario:
            archive.add_content(reproduction.scenario, reproduction.scenario_text.encode())
    archive.add_report(report, overview.detailed)
    for name, text in render_all(report).items():
        archive.add_content(name, text.encode())
    if plan:
        archive.add_content(paths.PLAN_FILE, plan.serialize().encode())
    for case in overview.detailed + report.findings + report.undecided:
        for name in _CASE_FILES:
            archive.add_file(directory.get_case_directory(case.id) / name)

    issue_path = path.with_suffix(".issue.md")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, archive.finish_archive())
        write_atomically(issue_path, body)
    except OSError as error:
        raise InputError(f"--out: cannot write {path}: {error.strerror}") from None
    return Bundle(path, issue_path, archive.omitted_names)


def _require_replaceable(path: Path) -> None:
    if path.suffix.lower() != ".zip":
        raise InputError(f"--out: {path} must end in .zip, or GitHub will not accept it")
    if not path.exists():
        return
    if path.is_file() and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as existing:
            if existing.comment == _ZIP_COMMENT:
                return
    raise InputError(f"--out: {path} already exists, and is not a bundle")


def _is_regular_file(directory: RunDirectory, path: Path) -> bool:
    """False through a symbolic link, which could lead to any of the user's files."""
    try:
        mode = path.lstat().st_mode
    except FileNotFoundError:
        return False
    expected_path = directory.path.resolve() / path.relative_to(directory.path)
    return stat.S_ISREG(mode) and path.resolve() == expected_path


def _read_regular_file(directory: RunDirectory, path: Path) -> bytes | None:
    if not _is_regular_file(directory, path):
        return None
    with path.open("rb") as file:
        return file.read(min(path.stat().st_size, MAX_REPORT_BYTES + 1))


def _build_reproduction(
    directory: RunDirectory, report: Report, case: CaseReport, planned_case: Case | None
) -> Reproduction:
    case_path = directory.get_case_directory(case.id)
    relative_path = case_path.relative_to(directory.path)
    has_script = _is_regular_file(directory, case_path / paths.REPRODUCER_FILE)
    script = str(relative_path / paths.REPRODUCER_FILE) if has_script else None
    for name in (paths.MINIMAL_SCENARIO_FILE, paths.SCENARIO_FILE):
        if content := _read_regular_file(directory, case_path / name):
            text = content.decode(errors="replace")
            return Reproduction(case, script, str(relative_path / name), text)
    if not planned_case:
        return Reproduction(case, script)
    text = serialize_scenario(planned_case, include_model=report.environment.target != "server")
    return Reproduction(case, script, str(relative_path / paths.SCENARIO_FILE), text)


class _BoundedArchive:
    """Accepts files in order of priority, and omits those that would exceed the limit."""

    def __init__(self, directory: RunDirectory) -> None:
        self.omitted_names: list[str] = []
        self._directory = directory
        self._buffer = io.BytesIO()
        self._zip = zipfile.ZipFile(self._buffer, "w", zipfile.ZIP_DEFLATED)
        self._zip.comment = _ZIP_COMMENT
        self._offered_names: set[str] = set()
        self._index_bytes = 0

    def add_content(self, name: str, content: bytes) -> None:
        if name in self._offered_names:
            return
        self._offered_names.add(name)
        if not self._has_space(name, content, MAX_BUNDLE_BYTES):
            self.omitted_names.append(name)
            return
        self._zip.writestr(name, content)
        self._index_bytes += _ENTRY_OVERHEAD_BYTES + len(name)

    def add_file(self, path: Path) -> None:
        if (content := _read_regular_file(self._directory, path)) is not None:
            self.add_content(str(path.relative_to(self._directory.path)), content)

    def add_report(self, report: Report, detailed_cases: list[CaseReport]) -> None:
        """Drops evidence from report.json until it takes at most half of the zip."""
        for cases_with_evidence in (report.cases, detailed_cases, []):
            ids = {case.id for case in cases_with_evidence}
            excluded = {
                index: {"evidence"} for index, case in enumerate(report.cases) if case.id not in ids
            }
            content = report.model_dump_json(indent=1, exclude={"cases": excluded}).encode()
            if self._has_space(paths.REPORT_FILE, content, MAX_BUNDLE_BYTES // 2):
                break
        if cases_with_evidence is not report.cases:
            self.omitted_names.append(f"some of the evidence in {paths.REPORT_FILE}")
        self.add_content(paths.REPORT_FILE, content)

    def finish_archive(self) -> bytes:
        if self.omitted_names:
            listing = "\n".join(self.omitted_names[:_MAX_LISTED_NAMES]) + "\n"
            self._zip.writestr(OMITTED_LIST_FILE, listing)
        self._zip.close()
        return self._buffer.getvalue()

    def _has_space(self, name: str, content: bytes, max_bytes: int) -> bool:
        used_bytes = self._buffer.tell() + self._index_bytes + _ENTRY_OVERHEAD_BYTES + len(name)
        free_bytes = max_bytes - used_bytes
        if free_bytes <= 0 or len(content) > MAX_REPORT_BYTES:
            return False
        return len(content) < free_bytes * 0.99 or len(zlib.compress(content)) < free_bytes
