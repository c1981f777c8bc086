"""Finds work that became slower by more than the noise of two runs explains."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from stallscope.reports.schema.report import CaseReport, Environment, Report

_NOISE_SIGMAS = 6
_MIN_TIMINGS_FOR_SPREAD = 50
_MAX_SMALL_SAMPLE_NOISE_RATIO = 4
_QUARTILE_SIGMAS = 0.6745
# Above these fractions of a case's time, other jobs on the machine determined its duration.
_MAX_CPU_WAIT_FRACTION = 0.2
_MAX_EXCUSED_FRACTION = 0.1
_MIN_SERVER_GROUP_SIZE = 4
_BUSY_MACHINE = "the machine was busy"

Metric = Literal["step time", "time to first token", "decode rate"]


class _Threshold(NamedTuple):
    ratio: float
    seconds: float
    group_ratio: float
    """For the median ratio of a scenario that has at least `min_group_size` timings."""
    min_group_size: int = 1


_GPU_THRESHOLD = _Threshold(1.2, 0.05, 1.2)
# A CPU shares caches and cores with other jobs in ways that no counter shows.
_CPU_THRESHOLD = _Threshold(2.0, 0.5, 2.0)
_UNKNOWN_LOAD_THRESHOLD = _Threshold(4.0, 2.0, 4.0)
_GPU_SERVER_THRESHOLD = _Threshold(1.5, 0.1, 1.2, _MIN_SERVER_GROUP_SIZE)
_OTHER_SERVER_THRESHOLD = _Threshold(4.0, 0.25, 2.0, _MIN_SERVER_GROUP_SIZE)


class Timing(NamedTuple):
    name: str
    old: float
    new: float
    """Seconds, for every metric."""
    metric: Metric = "step time"
    decode_tokens: int = 0

    @property
    def log_ratio(self) -> float:
        return math.log(self.new / self.old)

    def __str__(self) -> str:
        change = f"{self.old:.3g} s to {self.new:.3g} s"
        if self.metric == "decode rate":
            old_rate, new_rate = self.decode_tokens / self.old, self.decode_tokens / self.new
            change = f"{old_rate:,.1f} to {new_rate:,.1f} tokens/s"
        metric = "" if self.metric == "step time" else f"{self.metric} "
        return f"{self.name}: {metric}{change} ({self.new / self.old:.2f}x)"


@dataclass
class TimingComparison:
    slower: list[Timing]
    compared_count: int
    excluded_counts: dict[str, int]
    """The number of cases whose times were not compared, by reason."""


def get_step_seconds(case: CaseReport) -> float | None:
    """For a case that exceeded its budget, this is a lower bound."""
    seconds = case.phase_seconds.get("step", 0)
    return seconds if case.verdict in ("pass", "over_budget") and 0 < seconds < math.inf else None


def compare_times(
    old: Report, new: Report, pairs: Iterable[tuple[CaseReport, CaseReport]]
) -> TimingComparison:
    threshold = _select_threshold(new)
    groups: dict[Metric, dict[str, list[Timing]]] = {}
    comparison = TimingComparison([], 0, Counter())
    for old_case, new_case in sorted(
        pairs, key=lambda pair: (pair[1].mode or "", pair[1].tokens or 0)
    ):
        if old_case.verdict != "pass" or not (timings := list(_pair_timings(old_case, new_case))):
            continue
        if reason := _find_exclusion_reason(old.environment, new.environment, old_case, new_case):
            comparison.excluded_counts[reason] += 1
            if reason == _BUSY_MACHINE and new.environment.target == "server":
                comparison.slower += _find_slowdowns_despite_load(timings, new_case)
            continue
        comparison.compared_count += 1
        for timing in timings:
            groups.setdefault(timing.metric, {}).setdefault(new_case.scenario, []).append(timing)
    for timings_by_scenario in groups.values():
        comparison.slower += _find_slower_timings(timings_by_scenario, threshold)
    comparison.slower.sort(key=lambda timing: -timing.log_ratio)
    return comparison


def _pair_timings(old: CaseReport, new: CaseReport) -> Iterator[Timing]:
    """Yields a server's latencies if both cases have them, and otherwise the step time."""
    old_latency, new_latency = old.latency, new.latency
    if old_latency and new_latency and new.verdict == "pass":
        old_rate, new_rate = (
            old_latency.decode_tokens_per_second,
            new_latency.decode_tokens_per_second,
        )
        if (
            (tokens := min(old_latency.decode_tokens, new_latency.decode_tokens))
            and old_rate
            and new_rate
        ):
            yield Timing(new.id, tokens / old_rate, tokens / new_rate, "decode rate", tokens)
        old_seconds, new_seconds = old_latency.first_token_seconds, new_latency.first_token_seconds
        if old_seconds and new_seconds:
            yield Timing(new.id, old_seconds, new_seconds, "time to first token")
            return
    if (old_seconds := get_step_seconds(old)) and (new_seconds := get_step_seconds(new)):
        yield Timing(new.id, old_seconds, new_seconds)


def _find_slower_timings(groups: dict[str, list[Timing]], threshold: _Threshold) -> list[Timing]:
    log_ratios = [timing.log_ratio for group in groups.values() for timing in group]
    # A small shift of the whole run is not a finding, and must not push its tail into one.
    drift = statistics.median(log_ratios)
    if not 0 < drift < math.log(threshold.group_ratio) or len(log_ratios) < _MIN_TIMINGS_FOR_SPREAD:
        drift = 0
    noise = _estimate_noise([log_ratio - drift for log_ratio in log_ratios])

    def is_slower(timing: Timing, ratio: float, case_count: int = 1) -> bool:
        limit = max(math.log(ratio), drift + noise / math.sqrt(case_count))
        return timing.log_ratio > limit and timing.new - timing.old > threshold.seconds

    slower = []
    for scenario, group in groups.items():
        if slower_cases := [timing for timing in group if is_slower(timing, threshold.ratio)]:
            slower += slower_cases
            continue
        # The sum of many short cases can exceed a threshold that none exceeds alone.
        total = Timing(
            f"all {len(group):,} cases of {scenario}",
            sum(timing.old for timing in group),
            sum(timing.new for timing in group),
            group[0].metric,
            sum(timing.decode_tokens for timing in group),
        )
        median_log_ratio = statistics.median(timing.log_ratio for timing in group)
        if (
            len(group) >= threshold.min_group_size
            and median_log_ratio > math.log(threshold.group_ratio)
            and is_slower(total, threshold.group_ratio, len(group))
        ):
            slower.append(total)
    return slower


def _find_slowdowns_despite_load(timings: list[Timing], case: CaseReport) -> list[Timing]:
    """Those that remain without the time spent waiting, which a CPU server can cause itself."""
    waited_seconds = max(case.excused_seconds, case.cpu_wait_seconds or 0)
    runnable_fraction = 1 - waited_seconds / max(case.seconds, waited_seconds)
    ratio, seconds = _OTHER_SERVER_THRESHOLD.ratio, _OTHER_SERVER_THRESHOLD.seconds
    return [
        timing
        for timing in timings
        if timing.new * runnable_fraction > max(timing.old * ratio, timing.old + seconds)
    ]


def _select_threshold(report: Report) -> _Threshold:
    on_gpu = report.environment.device == "cuda"
    if report.environment.target == "server":
        return _GPU_SERVER_THRESHOLD if on_gpu else _OTHER_SERVER_THRESHOLD
    if on_gpu:
        return _GPU_THRESHOLD
    load_is_known = any(case.cpu_wait_seconds is not None for case in report.cases)
    return _CPU_THRESHOLD if load_is_known else _UNKNOWN_LOAD_THRESHOLD


def _find_exclusion_reason(
    old: Environment, new: Environment, old_case: CaseReport, new_case: CaseReport
) -> str | None:
    devices = {old_case.device, new_case.device}
    if "server" in (old.target, new.target):
        if not old.server or not new.server:
            return "the server is not known"
        if (old.server.name, old.server.served_model) != (new.server.name, new.server.served_model):
            return "they ran on different servers or models"
        if len(devices - {None}) > 1:
            return "they ran on different devices"
    elif None in devices:
        return "the device is not known"
    elif len(devices) > 1 or (new.device != "cuda" and old.cpu_cores != new.cpu_cores):
        return "they ran on different devices"
    if old_case.shared_gpu or new_case.shared_gpu:
        return "another process was on the GPU"
    if (
        (new_case.cpu_wait_seconds or 0) > _MAX_CPU_WAIT_FRACTION * new_case.seconds
        or new_case.excused_seconds > _MAX_EXCUSED_FRACTION * new_case.seconds
    ):
        return _BUSY_MACHINE
    return None


def _estimate_noise(log_ratios: list[float]) -> float:
    """Returns the largest log ratio that noise explains. Adjacent entries are similar cases."""
    # Noise is symmetric, so the cases that became faster measure it.
    squared_gains = [log_ratio**2 for log_ratio in log_ratios if log_ratio < 0]
    gain_estimate = _NOISE_SIGMAS * math.sqrt(statistics.fmean(squared_gains or [0]))
    if len(log_ratios) < _MIN_TIMINGS_FOR_SPREAD:
        return min(gain_estimate, math.log(_MAX_SMALL_SAMPLE_NOISE_RATIO))
    # Real gains must not hide a loss. Unlike noise, they move adjacent cases together.
    median_step = statistics.median(abs(b - a) for a, b in itertools.pairwise(log_ratios))
    return min(gain_estimate, _NOISE_SIGMAS * median_step / math.sqrt(2) / _QUARTILE_SIGMAS)
