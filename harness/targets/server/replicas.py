"""Separates scrapes that a load balancer sends to different replicas."""

from dataclasses import dataclass

from stallscope.harness.targets.server.samples import ServerMetrics

_MAX_REPLICAS = 64
_EXPIRY_ROUNDS = 8
"""A replica is forgotten after this many scrapes for each known replica have not reached it."""
_STALLED_SCRAPE_COUNT = 3


@dataclass
class _Replica:
    metrics: ServerMetrics
    scrape_index: int
    unchanged_count: int = 0
    """Consecutive scrapes that showed requests and no progress."""


class ReplicaTracker:
    """Replicas differ in their start time, or else in that each one's counter never decreases.

    A restarted server is a new replica, and the old one expires.
    """

    def __init__(self) -> None:
        self._replicas: list[_Replica] = []
        self._scrape_index = 0
        self._finished_work: float | None = None
        self._stalled: _Replica | None = None

    def add_scrape(self, metrics: ServerMetrics) -> ServerMetrics:
        """Returns the metrics of a stalled replica if there is one, and otherwise the totals.

        `finished_work` counts only the work of the replicas that the result describes.
        """
        self._scrape_index += 1
        expiry_index = self._scrape_index - _EXPIRY_ROUNDS * len(self._replicas)
        replicas = [each for each in self._replicas if each.scrape_index >= expiry_index]
        self._replicas = replicas[-_MAX_REPLICAS:]
        replica, added_work = self._update_replica(metrics)

        stalled = [each for each in self._replicas if each.unchanged_count >= _STALLED_SCRAPE_COUNT]
        if not any(each is self._stalled for each in stalled):
            self._stalled = next(iter(stalled), None)
        if self._finished_work is None:
            self._finished_work = metrics.finished_work
        elif self._stalled is None or self._stalled is replica:
            self._finished_work += added_work

        described = [
            each.metrics for each in ([self._stalled] if self._stalled else self._replicas)
        ]
        totals = {"finished_work": self._finished_work, "replica_count": len(self._replicas)}
        if len(described) == 1:
            return described[0].model_copy(update=totals)
        usages = [each.kv_usage for each in described if each.kv_usage is not None]
        return ServerMetrics(
            running_count=sum(each.running_count for each in described),
            waiting_count=sum(each.waiting_count for each in described),
            deferred_count=sum(each.deferred_count for each in described),
            kv_usage=sum(usages) / len(usages) if usages else None,
            is_suspended=any(each.is_suspended for each in described),
            has_hidden_queues=True,
        ).model_copy(update=totals)

    def _update_replica(self, metrics: ServerMetrics) -> tuple[_Replica, float]:
        """Returns the replica that `metrics` came from, and its work since its last scrape."""
        work = metrics.finished_work or 0
        candidates = [
            each
            for each in self._replicas
            if each.metrics.start_time == metrics.start_time
            and (each.metrics.finished_work or 0) <= work
        ]
        if not candidates:
            self._replicas.append(_Replica(metrics, self._scrape_index))
            return self._replicas[-1], 0
        replica = max(candidates, key=lambda each: each.metrics.finished_work or 0)
        update_time = metrics.update_time
        metrics.is_scheduler_silent = (
            bool(update_time) and update_time == replica.metrics.update_time
        )
        added_work = work - (replica.metrics.finished_work or 0)
        has_progressed = added_work or metrics.kv_usage != replica.metrics.kv_usage
        is_stalled = metrics.request_count and not has_progressed
        replica.unchanged_count = replica.unchanged_count + 1 if is_stalled else 0
        replica.metrics, replica.scrape_index = metrics, self._scrape_index
        return replica, added_work
