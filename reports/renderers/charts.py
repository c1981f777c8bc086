"""Lays out the chart that puts progress, load, GPU, CPU and requests on one time axis."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from stallscope.reports.renderers.views import select_requests
from stallscope.reports.schema.evidence import Point
from stallscope.reports.schema.report import CaseReport
from stallscope.reports.schema.requests import RequestSpan

LEFT, RIGHT = 96, 690
_TOP, _LANE_HEIGHT, _LANE_GAP = 26, 46, 16
_EMPTY_LANE_HEIGHT = 12
_MAX_REQUEST_ROWS = 32
_REQUEST_ROW_HEIGHT = 13
_MIN_STALL_WIDTH, _MIN_BAR_WIDTH = 4, 1.5


class _LaneSpec(NamedTuple):
    name: str
    fields: tuple[str, ...]
    """Of `Point`. The second is drawn dashed."""
    min_scale: float
    unit: str = ""
    dashed_label: str = ""
    is_optional: bool = False


_RESOURCE_LANES = (
    _LaneSpec("Running", ("running", "waiting"), 1, dashed_label="waiting", is_optional=True),
    _LaneSpec("KV cache", ("kv_percent",), 100, "%", is_optional=True),
    _LaneSpec("GPU", ("gpu_percent", "sm_percent"), 100, "%", dashed_label="SMs"),
    _LaneSpec("CPU", ("cpu_percent",), 100, "%"),
)


@dataclass
class Lane:
    name: str
    top: float
    bottom: float
    scale: str
    """The value at its top edge."""
    paths: dict[str, str]
    """SVG path data, by the field of `Point` that it draws. A gap is a missing reading."""
    dashed_label: str


class BarSegment(NamedTuple):
    phase: str
    x: float
    width: float


@dataclass
class RequestBar:
    request: RequestSpan
    top: float
    segments: list[BarSegment]


@dataclass
class Chart:
    lanes: list[Lane]
    request_bars: list[RequestBar]
    ticks: list[tuple[float, str]]
    stall_x: float | None
    stall_seconds: float
    bottom: float
    left: float = LEFT
    right: float = RIGHT


class _TimeAxis(NamedTuple):
    start: float
    end: float

    def get_x(self, seconds: float) -> float:
        fraction = (seconds - self.start) / (self.end - self.start)
        return round(LEFT + (RIGHT - LEFT) * min(max(fraction, 0), 1), 1)


def build_timeline_chart(case: CaseReport) -> Chart | None:
    if not (evidence := case.evidence):
        return None
    points = [point for point in evidence.series if math.isfinite(point.seconds)]
    times = [point.seconds for point in points]
    if len(set(times)) < 2 or max(times) <= 0:
        return None
    # A monitor's incident holds only the last minutes of a long run.
    axis = _TimeAxis(min(times) if min(times) > max(times) / 4 else 0, max(times))
    progress = _LaneSpec(
        "Tokens done" if case.tokens else "Progress", ("progress",), case.tokens or 1
    )
    lanes: list[Lane] = []
    for spec in (progress, *_RESOURCE_LANES):
        lane = _build_lane(spec, points, axis, lanes[-1].bottom + _LANE_GAP if lanes else _TOP)
        if lane.paths or not spec.is_optional:
            lanes.append(lane)
    bars_top = lanes[-1].bottom + 2 * _LANE_GAP
    visible_requests = [
        request
        for request in evidence.requests
        if request.stuck or request.end_seconds is None or request.end_seconds >= axis.start
    ]
    bars = [
        RequestBar(request, bars_top + row * _REQUEST_ROW_HEIGHT, _build_segments(request, axis))
        for row, request in enumerate(select_requests(visible_requests, _MAX_REQUEST_ROWS))
    ]
    bottom = bars[-1].top + _REQUEST_ROW_HEIGHT + 2 if bars else lanes[-1].bottom
    # In starvation and in a leak, other work continues until the verdict.
    is_stalled = (case.verdict == "hang" or case.provisional) and case.cause not in (
        "starvation",
        "kv_leak",
    )
    stall_start = evidence.last_progress_at if is_stalled else None
    stall_x = (
        None if stall_start is None else min(axis.get_x(stall_start), RIGHT - _MIN_STALL_WIDTH)
    )
    stall_seconds = max(axis.end - (stall_start or 0), 0)
    return Chart(lanes, bars, _build_ticks(axis), stall_x, stall_seconds, bottom)


def _build_lane(spec: _LaneSpec, points: list[Point], axis: _TimeAxis, top: float) -> Lane:
    readings = {field: [_get_reading(point, field) for point in points] for field in spec.fields}
    scale = max(spec.min_scale, *(value or 0 for values in readings.values() for value in values))
    paths = {}
    for field, values in readings.items():
        commands, command = [], "M"
        for point, value in zip(points, values, strict=True):
            if value is not None:
                y = top + _LANE_HEIGHT * (1 - value / scale)
                commands.append(f"{command}{axis.get_x(point.seconds)} {y:.1f}")
            command = "M" if value is None else "L"
        if commands:
            paths[field] = "".join(commands)
    dashed_label = spec.dashed_label if spec.fields[-1] in paths else ""
    bottom = top + (_LANE_HEIGHT if paths else _EMPTY_LANE_HEIGHT)
    return Lane(spec.name, top, bottom, f"{scale:,.0f}{spec.unit}", paths, dashed_label)


def _get_reading(point: Point, field: str) -> float | None:
    value: float | None = getattr(point, field)
    return max(value, 0) if value is not None and math.isfinite(value) else None


def _build_segments(request: RequestSpan, axis: _TimeAxis) -> list[BarSegment]:
    """Without an admission time, the wait in the queue counts as part of the prefill."""
    is_queued = request.admitted_seconds is not None or request.state == "waiting"
    transitions = [
        ("queued" if is_queued else "prefill", request.start_seconds),
        ("prefill", request.admitted_seconds),
        ("decode", request.first_token_seconds),
    ]
    starts = [(phase, axis.get_x(at)) for phase, at in transitions if at is not None]
    end_x = axis.get_x(axis.end if request.end_seconds is None else request.end_seconds)
    stops = [*(x for _, x in starts[1:]), end_x]
    return [
        BarSegment(phase, x, round(max(stop - x, _MIN_BAR_WIDTH), 1))
        for (phase, x), stop in zip(starts, stops, strict=True)
    ]


def _build_ticks(axis: _TimeAxis) -> list[tuple[float, str]]:
    duration = axis.end - axis.start
    unit, unit_seconds = (
        ("h", 3600) if duration > 4 * 3600 else ("min", 60) if duration > 600 else ("s", 1)
    )
    length = duration / unit_seconds
    power = 10 ** math.floor(math.log10(length / 7))
    step = next(power * factor for factor in (1, 2, 5, 10) if length / (power * factor) <= 7.001)
    first_index = math.ceil(axis.start / unit_seconds / step)
    values = [index * step for index in range(first_index, int(axis.end / unit_seconds / step) + 1)]
    return [(axis.get_x(value * unit_seconds), f"{value:,.9g} {unit}") for value in values]
