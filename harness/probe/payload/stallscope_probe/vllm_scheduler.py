"""Hooks on vLLM's scheduler."""

from time import monotonic_ns
from typing import Any

from . import layout
from .hooks import HookGroup
from .scheduler import SchedulerTracker, TrackedRequest
from .stream import MAX_DECODE_QUERY_TOKENS

_ACTIVE_STATES = {
    "WAITING": layout.WAITING,
    "RUNNING": layout.RUNNING,
    "PREEMPTED": layout.PREEMPTED,
}
_END_STATES = {
    "FINISHED_ABORTED": layout.CANCELLED,
    "FINISHED_ERROR": layout.FAILED,
    "FINISHED_IGNORED": layout.FAILED,
}
_BUSY_MEASUREMENT_INTERVAL_NANOSECONDS = 1_000_000_000


class VllmSchedulerHooks:
    def __init__(self, group: HookGroup, scheduler: Any, replica: int) -> None:
        self._scheduler = scheduler
        self._tracker = SchedulerTracker(replica)
        self._words = self._tracker.words
        self._pool_group = HookGroup("block pool")
        self._pool_group.on_disable = self._forget_pool
        self._admission_group = HookGroup("admission")
        self._admission: _AdmissionObserver | None = self._admission_group.run(
            _AdmissionObserver, self._admission_group, scheduler, self._tracker
        )
        self._is_measuring = False
        self._next_measurement_time = 0
        self._pool_group.run(self._publish_pool)
        group.wrap(scheduler, "add_request", after=self._add_request)
        group.wrap(scheduler, "schedule", self._start_iteration, self._end_iteration)
        group.wrap(scheduler, "update_from_output", after=self._finish_step)
        group.wrap(scheduler, "_free_request", after=self._end_request)
        if hasattr(scheduler, "set_pause_state"):
            group.wrap(scheduler, "set_pause_state", after=self._publish_pause)

    def _add_request(self, _: None, request: Any) -> None:
        key = request.request_id
        # A streaming input adds the same id again.
        if key not in self._tracker.requests and not request.is_finished():
            tracked = self._tracker.add_request(
                key,
                request,
                request.num_prompt_tokens,
                request.max_tokens,
                () if request.prompt_token_ids is None else request.prompt_token_ids,
                request.cache_salt,
            )
            self._update_request(tracked)

    def _update_request(self, tracked: TrackedRequest) -> None:
        request = tracked.request
        self._tracker.update_request(
            tracked,
            _ACTIVE_STATES.get(request.status._name_, layout.DEFERRED),
            request.num_computed_tokens,
            request.num_output_tokens,
            request.num_preemptions,
        )

    def _end_request(self, _: Any, request: Any, *__: Any, **___: Any) -> None:
        state = _END_STATES.get(request.status.name, layout.FINISHED)
        self._tracker.end_request(request.request_id, state, request.num_output_tokens)
        self._pool_group.run(self._publish_pool)

    def _start_iteration(self, *_: Any, **__: Any) -> None:
        if self._words[layout.WAITING_COUNT] and self._admission:
            # Observing costs a wrapper call for each running request, so it is then infrequent.
            now = monotonic_ns()
            if not self._words[layout.RUNNING_COUNT] or now >= self._next_measurement_time:
                self._next_measurement_time = now + _BUSY_MEASUREMENT_INTERVAL_NANOSECONDS
                self._is_measuring = True
                self._admission_group.run(self._admission.start_measurement)

    def _end_iteration(self, output: Any, *_: Any, **__: Any) -> None:
        tracker, token_count = self._tracker, output.total_num_scheduled_tokens
        for new_request in output.scheduled_new_reqs:
            if tracked := tracker.requests.get(new_request.req_id):
                self._update_request(tracked)
        if token_count > len(output.num_scheduled_tokens):
            for key, count in output.num_scheduled_tokens.items():
                if count > MAX_DECODE_QUERY_TOKENS and (tracked := tracker.requests.get(key)):
                    self._update_request(tracked)
            self._pool_group.run(self._publish_pool)
        if self._is_measuring and self._admission:
            self._is_measuring = False
            self._admission_group.run(self._admission.end_measurement)
        is_due = tracker.record_iteration(token_count > 0)
        if is_due or len(self._scheduler.running) != self._words[layout.RUNNING_COUNT]:
            tracker.run_refresh(self._refresh_requests)

    def _finish_step(self, _: Any, scheduler_output: Any, *__: Any, **___: Any) -> None:
        if token_count := scheduler_output.total_num_scheduled_tokens:
            self._tracker.record_finished_step(token_count)
        # This may be the last call before the engine sleeps.
        running_count = len(self._scheduler.running)
        if running_count != self._words[layout.RUNNING_COUNT]:
            self._tracker.run_refresh(self._refresh_requests)
        elif not running_count:
            self._pool_group.run(self._publish_pool)

    def _refresh_requests(self) -> None:
        requests, scheduler = self._tracker.requests, self._scheduler
        for tracked in requests.values():
            self._update_request(tracked)
        self._pool_group.run(self._publish_pool)
        if getattr(scheduler, "connector", None) is not None:
            is_loading = any(
                tracked.request.status.name == "WAITING_FOR_REMOTE_KVS"
                for tracked in requests.values()
                if tracked.state == layout.DEFERRED
            )
            # Finished requests hold blocks until these are sent, and a lookup defers admission.
            is_sending = len(scheduler.requests) > len(requests)
            is_refused = bool(self._admission and self._admission.has_refusal)
            is_blocked = bool(self._words[layout.WAITING_COUNT]) and (is_sending or not is_refused)
            is_idle = not self._words[layout.RUNNING_COUNT]
            self._tracker.segment.set_phase("kv_transfer", is_loading or (is_blocked and is_idle))

    def _publish_pool(self) -> None:
        pool = self._scheduler.kv_cache_manager.block_pool
        self._words[layout.FREE_BLOCKS] = pool.get_num_free_blocks()
        self._words[layout.TOTAL_BLOCKS] = pool.num_gpu_blocks - 1  # Without the null block.

    def _forget_pool(self) -> None:
        self._words[layout.TOTAL_BLOCKS] = 0

    def _publish_pause(self, *_: Any, **__: Any) -> None:
        self._tracker.segment.set_phase("pause", self._scheduler.pause_state.name != "UNPAUSED")


class _AdmissionObserver:
    """Records the block counts that the scheduler itself computes for a waiting request.

    Its wrappers are installed only during a measured iteration.
    """

    def __init__(self, group: HookGroup, scheduler: Any, tracker: SchedulerTracker) -> None:
        self._group, self._tracker = group, tracker
        self._pool = scheduler.kv_cache_manager.block_pool
        self._demands: dict[str, dict[str, Any]] = {}
        self._group_demands: list[dict[str, Any]] = []
        self.has_refusal = False
        coordinator = scheduler.kv_cache_manager.coordinator
        for manager in coordinator.single_type_managers:
            self._observe_manager(manager)
        group.wrap(coordinator, "get_num_blocks_to_allocate", after=self._record_total)
        group.remove_wrappers()

    def start_measurement(self) -> None:
        self._demands.clear()
        self._group_demands = []
        self._group.restore_wrappers()

    def end_measurement(self) -> None:
        self._group.remove_wrappers()
        self.has_refusal = False
        for key, demand in self._demands.items():
            tracked = self._tracker.requests.get(key)
            if tracked and tracked.request.status.name in ("WAITING", "PREEMPTED"):
                self._tracker.record_refusal(tracked, tracked.request.num_tokens, [demand])
                self.has_refusal = True
                return

    def _observe_manager(self, manager: Any) -> None:
        kind = type(manager).__name__.removesuffix("Manager")
        shape = {"kind": kind, "block_tokens": manager.block_size}

        def record_share(block_count: int, *_: Any, **__: Any) -> None:
            self._group_demands.append({**shape, "required_blocks": block_count})

        self._group.wrap(manager, "get_num_blocks_to_allocate", after=record_share)

    def _record_total(self, block_count: int, request_id: str, *_: Any, **__: Any) -> None:
        groups, self._group_demands = self._group_demands, []
        tracked = self._tracker.requests.get(request_id)
        known = self._demands.get(request_id)
        # The whole prompt and its first chunk are counted separately.
        is_largest = not known or block_count > known["required_blocks"]
        if tracked and tracked.state != layout.RUNNING and is_largest:
            self._demands[request_id] = {
                "name": "KV",
                "required_blocks": block_count,
                "free_blocks": self._pool.get_num_free_blocks(),
                "total_blocks": self._pool.num_gpu_blocks - 1,
                "groups": groups,
            }
