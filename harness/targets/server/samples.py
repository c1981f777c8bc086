"""The records of a server's timeline. Each alias is a key that version 0.1.0 saved."""

from typing import Literal

from pydantic import Field

from stallscope.harness.targets.server.workloads.records import RequestProgress, WorkloadResult
from stallscope.harness.watchdog.samplers.probe.samples import ProbeSample
from stallscope.harness.watchdog.samples import DetectorConfig, QueueLoad, Sample
from stallscope.reports.schema.record import Record, Seconds, define_renamed_field

RULES_VERSION = 2

ProgressSignal = Literal["stream", "counter", "gauge", "none"]
"""What changes during a prefill: events in our stream, a work counter, KV usage, or nothing."""
EngineState = Literal["iterating", "suspended", "blocked"]
"""The outcome of a query that the engine answers between steps. `blocked` is a timeout."""


class ServerMetrics(Record):
    """Of the whole server, so they include other clients' requests."""

    running_count: int = define_renamed_field("running_count", "running")
    waiting_count: int = define_renamed_field("waiting_count", "waiting")
    """Excludes deferred requests."""
    deferred_count: int = 0
    """Requests that wait for a KV transfer, and not for the scheduler."""
    finished_work: float | None = define_renamed_field("finished_work", "work", None)
    """Increases only when tokens or batches are finished."""
    kv_usage: float | None = None
    admission_attempts: float | None = define_renamed_field(
        "admission_attempts", "admission_tries", None
    )
    """Increases when the scheduler examines a waiting request."""
    preemption_count: float | None = None
    is_suspended: bool = False
    """The engine was put to sleep or paused."""
    has_hidden_queues: bool = False
    """A healthy request can wait where these metrics do not count it."""
    update_time: float | None = None
    """When the scheduler published them, on a server that also does so while it is idle."""
    is_scheduler_silent: bool = False
    """`update_time` equals that of the previous scrape, so the scheduler is not idle."""
    start_time: float | None = Field(default=None, exclude=True)
    """Of the server's process. It distinguishes replicas."""
    replica_count: int = 1
    """The replicas that scrapes have reached behind a load balancer."""

    @property
    def request_count(self) -> int:
        return self.running_count + self.waiting_count + self.deferred_count


class ServerSample(Sample):
    workload: RequestProgress | None = define_renamed_field("workload", "traffic", None)
    """None while a passive session has sent no request."""
    workload_result: WorkloadResult | None = define_renamed_field("workload_result", "ending", None)
    metrics: ServerMetrics | None = define_renamed_field("metrics", "load", None)
    scrape_count: int = define_renamed_field("scrape_count", "load_answers", 0)
    health_status: int | None = define_renamed_field("health_status", "health", None)
    """The latest HTTP status of the adapter's `health_path`."""
    health_response_count: int = define_renamed_field("health_response_count", "health_answers", 0)
    is_refusing_connections: bool = False
    is_poll_overdue: bool = False
    """A scrape or a health check is unanswered after `poller.OVERDUE_SECONDS`."""
    engine_state: EngineState | None = None
    engine_response_count: int = 0
    """Queries that were answered with the state `iterating`."""
    probe: ProbeSample | None = None
    rank_cpu_seconds: dict[int, Seconds] = Field(default_factory=dict)
    """By pid. Read only during a stall."""
    is_self_contained: bool = False
    """The process tree serves requests itself, and waits for no peer or unsampled device.

    Read only during a stall.
    """

    @property
    def has_ended(self) -> bool:
        result = self.workload_result
        return self.process is None or (result is not None and result.kind == "finished")

    @property
    def own_request_count(self) -> int:
        if self.workload is None:
            return 0
        return 1 if self.workload.active_count is None else self.workload.active_count

    @property
    def load(self) -> ProbeSample | ServerMetrics | None:
        """The most accurate source of `running_count`, `waiting_count` and `kv_usage`."""
        return self.probe if self.probe and self.probe.schedulers else self.metrics

    @property
    def queue_load(self) -> QueueLoad:
        if not (load := self.load):
            return QueueLoad()
        kv_percent = None if load.kv_usage is None else round(100 * load.kv_usage, 1)
        return QueueLoad(load.running_count, load.waiting_count, kv_percent)


class ServerDetectorConfig(DetectorConfig):
    target: str = "server"
    rules_version: int = 1
    """1 in timelines of version 0.1.0, which replay under its stricter conditions for a hang."""
    is_passive: bool = False
    """There is no workload, so the session has no end and any client's request is observed."""
    signal: ProgressSignal
    budget_seconds: float | None = None
    is_limit_known: bool = define_renamed_field("is_limit_known", "limit_is_known", False)
    suspicion_seconds: float = define_renamed_field("suspicion_seconds", "pause_seconds")
    """The shortest stall that is a suspicion. A typical compile must be shorter."""
    has_nonblocking_health: bool = define_renamed_field(
        "has_nonblocking_health", "health_is_prompt", False
    )
    has_stale_gauges: bool = False
    can_exceed_context: bool = False
    """The workload's concurrent requests are longer in all than a context that they may share."""
    uses_gpu: bool = False
    prefill_seconds: Seconds = 0
    """An upper estimate for the workload's longest prompt, from the times of earlier requests."""
    linear_seconds: Seconds = 0
    """The same, if the cost of a token did not grow with its position."""
    max_prefill_seconds: Seconds = define_renamed_field("max_prefill_seconds", "fullest_seconds", 0)
    """The same, for the longest prompt that another client could send."""
