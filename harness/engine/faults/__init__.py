"""Each fault is the healthy engine with one component replaced by a defective version."""

from collections.abc import Callable

from stallscope.harness.engine.components import EngineComponents
from stallscope.harness.engine.faults import host, kernel, scheduling
from stallscope.harness.engine.policy import EvictionPolicy, SchedulerPolicy
from stallscope.kernels.interface import KernelComponents

_SCHEDULER_FAULTS = {
    "swa-admission": SchedulerPolicy(count_admission_blocks=scheduling.charge_whole_prompt),
    "zero-token-chunk": SchedulerPolicy(select_chunk_size=scheduling.round_chunk_down),
    "preempt-loop": SchedulerPolicy(eviction=EvictionPolicy(scheduling.recycle_nothing)),
    "host-spin": SchedulerPolicy(eviction=EvictionPolicy(scheduling.walk_table)),
    "null-block": SchedulerPolicy(count_pool_blocks=scheduling.omit_null_block),
    "table-alignment": SchedulerPolicy(align_table_width=scheduling.skip_table_padding),
    "mixed-batch": SchedulerPolicy(select_prefill_rows=scheduling.slice_prefill_from_row_zero),
    "resume-deadlock": SchedulerPolicy(enqueue_request=scheduling.enqueue_with_pinned_prefix),
    "cancel-leak": SchedulerPolicy(abort_request=scheduling.abort_without_release),
    "abort-in-prefill": SchedulerPolicy(abort_request=scheduling.abort_and_drop_chunked_prefill),
    "pinned-chunks": SchedulerPolicy(
        eviction=EvictionPolicy(scheduling.pin_latest_chunks, scheduling.shrink_pinned_chunk)
    ),
    "starvation": SchedulerPolicy(select_candidates=scheduling.select_first_fit),
}
_HOST_FAULTS: dict[str, Callable[[], None]] = {
    "lock-order": host.take_locks_in_both_orders,
    "native-lock": host.lock_native_mutex_twice,
    "worker-stopped": host.stop_process,
    "worker-killed": host.kill_process,
    "worker-memory": host.leak_memory,
}
_KERNEL_FAULTS = {
    "kernel-barrier": KernelComponents(tile_wait=kernel.Barrier(kernel.signal_first_4k_rows)),
    "ragged-tile": KernelComponents(tile_wait=kernel.Barrier(kernel.signal_whole_tiles)),
    "lost-signal": KernelComponents(tile_wait=kernel.Barrier(kernel.signal_with_late_reset)),
    "tile-overflow": KernelComponents(choose_tiles=kernel.choose_128_tiles),
}

FAULTS = {
    **{name: EngineComponents(policy) for name, policy in _SCHEDULER_FAULTS.items()},
    **{
        name: EngineComponents(SchedulerPolicy(prepare_step=host.trigger_past_4k(action)))
        for name, action in _HOST_FAULTS.items()
    },
    **{name: EngineComponents(kernels=kernels) for name, kernels in _KERNEL_FAULTS.items()},
    "int32-offset": EngineComponents(
        kernels=KernelComponents(compute_query_offset=kernel.compute_wrapped_offset), needs_gpu=True
    ),
}
