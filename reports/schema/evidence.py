"""The evidence of a failing case. `missing` names each part that was unavailable."""

from typing import Literal

from pydantic import Field

from stallscope.reports.schema.frame import Frame
from stallscope.reports.schema.record import Label, Record, Seconds, Text
from stallscope.reports.schema.requests import RequestSpan


class ThreadStack(Record):
    name: Text
    thread_id: int | None = None
    holds_gil: bool = False
    frames: list[Frame] = Field(description="Innermost first, as `function (file:line)`")


class StackSample(Record):
    pid: int
    tool: Label
    threads: list[ThreadStack]
    role: Literal["engine", "frontend"] | None = Field(
        default=None, description="In a server: `engine` for a scheduler or a worker"
    )


class ThreadWait(Record):
    pid: int
    thread_id: int
    name: Text
    state: Label
    wait: Text = ""


class Step(Record):
    number: int
    chunks: list[tuple[int, int, int]] = Field(description="Each is [request, start, stop)")
    running: int
    waiting: int


class Pool(Record):
    name: Label
    capacity: int
    free: int
    asked: int | None = Field(default=None, description="Required by the first waiting request")


class Tile(Record):
    program: int
    sequence: int
    head: int
    queries: tuple[int, int] = Field(description="First and last position")
    keys: tuple[int, int] | None = None
    kv_tiles: tuple[int, int] | None = None


class TileMap(Record):
    kernel: Text
    layer: int | None
    programs: int
    done: int
    open: int
    open_tiles: list[Tile] = Field(description="The first few")
    programs_per_cell: int
    cells: str = Field(
        pattern=r"^[#!.]*$",
        description="In launch order: `!` has an open program, `#` is all done, `.` is neither",
    )


class GpuKernel(Record):
    """What cuda-gdb found running."""

    name: Text
    source: Text | None = None
    output: Text


class Point(Record):
    seconds: Seconds
    progress: float
    cpu_percent: float | None = None
    gpu_percent: float | None = None
    sm_percent: float | None = None
    watts: float | None = None
    running: int | None = Field(default=None, description="Requests")
    waiting: int | None = None
    kv_percent: float | None = None


class RankProgress(Record):
    rank: int
    pid: int | None = None
    last_step: int | None = Field(default=None, description="The last that it completed")
    last_layer: int | None = None
    pending: Text = Field(default="", description="The operation that has not completed")
    behind: bool = False


class Evidence(Record):
    series: list[Point] = Field(default_factory=list)
    last_progress_at: Seconds | None = None
    tiles: TileMap | None = None
    gpu_kernel: GpuKernel | None = None
    pools: list[Pool] = Field(default_factory=list)
    requests: list[RequestSpan] = Field(default_factory=list)
    ranks: list[RankProgress] = Field(default_factory=list)
    steps: list[Step] = Field(default_factory=list)
    stacks: list[StackSample] = Field(default_factory=list)
    waits: list[ThreadWait] = Field(default_factory=list)
    facts: dict[Label, Text] = Field(default_factory=dict, description="Other readings, by name")
    traceback: Text = ""
    log_tail: Text = ""
    missing: dict[Label, Text] = Field(default_factory=dict, description="Collector to reason")
