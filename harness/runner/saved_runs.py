"""The API functions that work on saved runs. They start no target, so they import none."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from stallscope.reports.schema.report import Report
from stallscope.reports.store.run_directory import RunDirectory

if TYPE_CHECKING:
    from stallscope.reports.bundle import Bundle
    from stallscope.reports.comparison.summary import ComparisonSummary


@dataclass(frozen=True)
class Run:
    report: Report
    folder: Path
    """The run directory."""


def open_run(folder: str | Path) -> Run:
    directory = RunDirectory.open(Path(folder))
    return Run(directory.read_report(), directory.path)


def bundle(directory: str | Path, *, out: str | Path | None = None) -> Bundle:
    """`stallscope bundle`: writes a zip to `out`, and an issue body beside it."""
    from stallscope.reports.bundle import write_bundle

    return write_bundle(RunDirectory.open(Path(directory)), None if out is None else Path(out))


def compare(*directories: str | Path) -> ComparisonSummary:
    """`stallscope compare`: takes two or more runs, oldest first."""
    from stallscope.reports.comparison.summary import compare_runs

    return compare_runs([Path(directory) for directory in directories])


def merge(*shards: str | Path, out: str | Path) -> Run:
    """`stallscope merge`: writes the merged run to the new directory `out`."""
    from stallscope.reports.merge import merge_runs

    directory, report = merge_runs([Path(shard) for shard in shards], Path(out))
    return Run(report, directory.path)
