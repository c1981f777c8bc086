"""Merges the shards of a run into one run directory."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from stallscope.reports.comparison.environments import list_environment_changes
from stallscope.reports.schema.report import Report
from stallscope.reports.store.atomic import write_atomically
from stallscope.reports.store.plan import Plan
from stallscope.reports.store.run_directory import RunDirectory
from stallscope.scenarios.errors import InputError

_MAX_SHARDS = 100_000
_MAX_LISTED_SHARDS = 20


class _Shard(NamedTuple):
    directory: RunDirectory
    report: Report
    number: int
    shard_count: int

    @property
    def name(self) -> str:
        return f"{self.number}/{self.shard_count}"


def merge_runs(paths: Sequence[Path], out: Path) -> tuple[RunDirectory, Report]:
    """Leaves the shards unchanged, and writes nothing unless they belong to one run."""
    if not paths:
        raise InputError("merge takes at least one shard")
    RunDirectory.require_unused(out)
    if (plan_path := RunDirectory(out.expanduser()).plan_path).exists():
        raise InputError(f"--out: {out} already holds {plan_path.name}")
    shards = sorted(map(_load_shard, paths), key=lambda shard: shard.number)
    _require_one_run(shards)
    report, plan = _merge_reports(shards), _merge_plans(shards)
    directory = RunDirectory.create(out)
    try:
        for shard in shards:
            _link_cases(shard, directory)
        write_atomically(directory.plan_path, plan.serialize())
    except BaseException:
        shutil.rmtree(directory.cases_path, ignore_errors=True)
        raise
    directory.save_report(report)
    return directory, report


def _load_shard(path: Path) -> _Shard:
    directory = RunDirectory.open(path)
    report = directory.read_report()
    if not report.shard:
        raise InputError(f"{path} is not a shard; only runs made with --shard are merged")
    shard = _Shard(directory, report, *report.shard)
    if not 1 <= shard.number <= shard.shard_count <= _MAX_SHARDS:
        raise InputError(f"{path} is damaged: there is no shard {shard.name}")
    return shard


def _require_one_run(shards: list[_Shard]) -> None:
    first = shards[0]
    paths_by_item: dict[str, Path] = {}
    for shard in shards:
        path = shard.directory.path
        if (shard.report.plan_id, shard.shard_count) != (first.report.plan_id, first.shard_count):
            raise InputError(
                f"{first.directory.path} (shard {first.name}) and {path} (shard {shard.name}) "
                "are from runs that were planned differently"
            )
        for item in (f"shard {shard.name}", *(f"case {case.id}" for case in shard.report.cases)):
            if item in paths_by_item:
                raise InputError(
                    f"{item} is duplicated: it is in {paths_by_item[item]} and in {path}"
                )
            paths_by_item[item] = path


def _merge_reports(shards: list[_Shard]) -> Report:
    first, shard_count = shards[0].report, shards[0].shard_count
    reports = [shard.report for shard in shards]
    missing = sorted(set(range(1, shard_count + 1)) - {shard.number for shard in shards})
    notes = [note for report in reports for note in report.notes]
    if missing:
        names = ", ".join(f"{number}/{shard_count}" for number in missing[:_MAX_LISTED_SHARDS])
        notes.append(f"Missing shards: {names}{' and more' * (len(missing) > _MAX_LISTED_SHARDS)}.")
    for shard, report in zip(shards, reports, strict=True):
        if not report.is_complete:
            progress = f"{len(report.cases):,} of {report.planned:,}"
            notes.append(f"Shard {shard.name} did not finish: it has {progress} cases.")
        if changes := list_environment_changes(first.environment, report.environment):
            notes.append(f"Shard {shard.name} differs from the first: {'; '.join(changes)}.")
    is_finished = not missing and all(report.state == "finished" for report in reports)
    # A copy skips validation, so saved text is not redacted again.
    return first.model_copy(
        update={
            "state": "finished" if is_finished else "interrupted",
            "started": min((report.started for report in reports), key=lambda at: at.timestamp()),
            "seconds": round(sum(report.seconds for report in reports), 4),
            "command": re.sub(r" --shard \d+/\d+", "", first.command),
            "notes": list(dict.fromkeys(notes)),
            "shard": None,
            "missing_shards": missing,
            "planned": sum(report.planned for report in reports),
            "cases": [case for report in reports for case in report.cases],
        }
    )


def _merge_plans(shards: list[_Shard]) -> Plan:
    plan = Plan.load(shards[0].directory)
    cases = list(plan.cases)
    for shard in shards[1:]:
        cases += Plan.load(shard.directory).cases
    return plan.replace_cases(cases)


def _link_cases(shard: _Shard, destination: RunDirectory) -> None:
    for case in shard.report.cases:
        source = shard.directory.get_case_directory(case.id)
        if source.is_dir() and not source.is_symlink():
            _link_tree(str(source), f"{destination.cases_path}/{source.name}")


def _link_tree(source: str, destination: str) -> None:
    """Hard links are safe, because a finished case's files are replaced and never modified."""
    os.mkdir(destination)  # noqa: PTH102
    for entry in os.scandir(source):
        link_path = f"{destination}/{entry.name}"
        if entry.is_dir(follow_symlinks=False):
            _link_tree(entry.path, link_path)
        elif entry.is_file(follow_symlinks=False):
            try:
                os.link(entry.path, link_path)
            except OSError:
                shutil.copyfile(entry.path, link_path)
