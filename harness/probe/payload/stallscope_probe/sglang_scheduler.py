"""Hooks on SGLang's scheduler."""

import sys
from typing import Any

from . import layout
from .hooks import HookGroup
from .scheduler import SchedulerTracker, TrackedRequest
from .segment import UnsupportedError

_TRANSFER_TABLES = ("ongoing_prefetch", "ongoing_load_back", "ongoing_write_through")


class SglangSchedulerHooks:
    """Requests are keyed by `id`, since a client chooses the request id and may repeat it."""

    def __init__(self, group: HookGroup, scheduler: Any, replica: int) -> None:
        if (
            scheduler.disaggregation_mode.name != "NULL"
            or getattr(scheduler, "dllm_config", None) is not None
            or any(getattr(scheduler, name, False) for name in ("enable_hisparse", "enable_pdmux"))
        ):
            raise UnsupportedError(
                "disaggregation, multiplexing, HiSparse and diffusion use other request queues"
            )
        self._scheduler = scheduler
        self._tracker = SchedulerTracker(replica)
        self._words = self._tracker.words
        self._pool_group = HookGroup("block pool")
        self._pool_group.on_disable = self._forget_pool
        self._admission_group = HookGroup("admission")
        self._admission_group.run(self._hook_admission)
        group.wrap(scheduler, "_add_request_to_queue", after=self._queue_request)
        group.wrap(scheduler, "get_next_batch_to_run", after=self._end_iteration)
        group.wrap(scheduler, "process_batch_result", after=self._finish_step)

    def _queue_request(self, _: None, req: Any, *__: Any, **___: Any) -> None:
        if tracked := self._tracker.requests.get(id(req)):
            self._update_request(tracked, layout.PREEMPTED)
        else:
            self._tracker.add_request(
                id(req),
                req,
                len(req.origin_input_ids),
                req.sampling_params.max_new_tokens or 0,
                req.origin_input_ids,
                req.extra_key,
            )

    def _update_request(self, tracked: TrackedRequest, state: int) -> None:
        req = tracked.request
        self._tracker.update_request(
            tracked, state, req.kv_committed_len, len(req.output_ids), req.retraction_count
        )

    def _end_request(self, req: Any) -> None:
        """A request that is aborted in the queue is dropped without a reason."""
        reason, state = req.finished_reason, layout.FINISHED
        if reason is None or type(reason).__name__ == "FINISH_ABORT":
            state = layout.FAILED if getattr(reason, "status_code", None) else layout.CANCELLED
        self._tracker.end_request(id(req), state, len(req.output_ids))

    def _end_iteration(self, plan: Any, *_: Any, **__: Any) -> None:
        tracker, batch = self._tracker, plan.batch_to_run
        has_tokens = batch is not None and bool(batch.reqs)
        if has_tokens and not batch.forward_mode.is_decode():
            for req in batch.reqs:
                if tracked := tracker.requests.get(id(req)):
                    self._update_request(tracked, layout.RUNNING)
            self._pool_group.run(self._publish_pool)
        is_due = tracker.record_iteration(has_tokens)
        if (
            is_due
            or len(self._scheduler.waiting_queue) != self._words[layout.WAITING_COUNT]
            or (not has_tokens and self._words[layout.RUNNING_COUNT])
        ):
            tracker.run_refresh(lambda: self._refresh_requests(plan))

    def _finish_step(self, _: Any, batch: Any, *__: Any, **___: Any) -> None:
        if not batch.reqs:
            return
        is_decode = batch.forward_mode.is_decode()
        token_count = len(batch.reqs) if is_decode else sum(batch.extend_lens or ())
        self._tracker.record_finished_step(token_count or len(batch.reqs))
        for req in batch.reqs:
            if req.finished_reason is not None:
                self._end_request(req)
        if not self._tracker.requests:
            self._pool_group.run(self._publish_pool)

    def _refresh_requests(self, plan: Any) -> None:
        """SGLang has no single function that ends a request, so its queues are searched."""
        scheduler, tracker = self._scheduler, self._tracker
        batches = [plan.batch_to_run, plan.running_batch, scheduler.last_batch]
        batches += [*getattr(scheduler, "mbs", ()), *getattr(scheduler, "running_mbs", ())]
        running = {id(req) for batch in batches if batch is not None for req in batch.reqs}
        running.add(id(scheduler.chunked_req))
        waiting = set(map(id, scheduler.waiting_queue))
        for key, tracked in list(tracker.requests.items()):
            if key in waiting:
                self._update_request(tracked, min(tracked.state, layout.PREEMPTED))
            elif key in running and tracked.request.finished_reason is None:
                self._update_request(tracked, layout.RUNNING)
            else:
                self._end_request(tracked.request)
        self._pool_group.run(self._publish_pool)
        is_idle = bool(waiting) and not self._words[layout.RUNNING_COUNT]
        has_transfer = any(getattr(scheduler.tree_cache, name, None) for name in _TRANSFER_TABLES)
        tracker.segment.set_phase("kv_transfer", is_idle and has_transfer)

    def _publish_pool(self) -> None:
        statistics = self._scheduler.pool_stats_observer.get_pool_stats()
        free_tokens = statistics.full_available_size + statistics.full_evictable_size
        page_tokens = self._scheduler.page_size
        self._words[layout.FREE_BLOCKS] = free_tokens // page_tokens
        self._words[layout.TOTAL_BLOCKS] = (free_tokens + statistics.full_num_used) // page_tokens

    def _forget_pool(self) -> None:
        self._words[layout.TOTAL_BLOCKS] = 0

    def _hook_admission(self) -> None:
        policy = sys.modules["sglang.srt.managers.schedule_policy"]
        self._max_reserved_tokens = policy.CLIP_MAX_NEW_TOKENS
        self._admission_group.wrap(policy.PrefillAdder, "add_one_req", after=self._record_admission)

    def _record_admission(self, result: Any, adder: Any, req: Any, *_: Any, **__: Any) -> None:
        """Repeats the comparison of `add_one_req`, which refuses a demand equal to the budget."""
        tracked = self._tracker.requests.get(id(req))
        if result.name != "NO_TOKEN" or not tracked or req in adder.can_run_list:
            return
        page_tokens = adder.page_size
        prompt_tokens = len(req.full_untruncated_fill_ids)
        new_tokens = prompt_tokens - len(req.prefix_indices)
        output_tokens = max(req.sampling_params.max_new_tokens - len(req.output_ids), 0)
        required_tokens = new_tokens + min(output_tokens, self._max_reserved_tokens) + page_tokens
        total_blocks = self._words[layout.TOTAL_BLOCKS]
        pools = [
            _describe_pool("KV", required_tokens, adder.rem_total_tokens, total_blocks, page_tokens)
        ]
        if adder.is_hybrid_swa:
            required_tokens = adder._swa_budget_for_req(
                adder.ceil_paged_tokens(new_tokens - req.host_hit_length),
                adder._swa_new_tokens(req),
            )
            total_blocks = adder.token_to_kv_pool_allocator.size_swa // page_tokens
            free_tokens = adder.rem_swa_tokens
            pools.append(
                _describe_pool(
                    "sliding KV", required_tokens, free_tokens, total_blocks, page_tokens
                )
            )
        self._tracker.record_refusal(tracked, prompt_tokens, pools)


def _describe_pool(
    name: str, required_tokens: int, free_tokens: float, total_blocks: int, page_tokens: int
) -> dict[str, Any]:
    required_blocks = int(required_tokens) // page_tokens + 1
    return {
        "name": name,
        "required_blocks": required_blocks,
        "free_blocks": max(int(free_tokens), 0) // page_tokens,
        "total_blocks": total_blocks,
        "groups": [{"kind": name, "block_tokens": page_tokens, "required_blocks": required_blocks}],
    }
