"""Faults for vLLM 0.19 to 0.36.

ADMISSION     Sliding-window groups are charged for the whole prompt, as vLLM 0.19.1 always does.
SPIN          The last layer spins in a step of MIN_FAULT_TOKENS or more. On the CPU the last rank
              sleeps there instead.
CONCURRENCY   A long prompt is not admitted while another long prompt waits.
CANCELLATION  An aborted request's blocks are not freed until the switch is turned off.
ABORT         An abort leaves each other request that is in its prefill without further blocks.
WRONG_SLICE   In a batch that mixes decodes with prefills, the prefills read their queries from
              row 0 instead of the row after the decodes.
"""

import time
import weakref
from typing import Any

from stallscope_faults.switches import MIN_FAULT_TOKENS, ProbeSwitch, Switch, open_switches
from stallscope_faults.weights import randomize_weights

_LAST_LAYER = ".layers.5."
_switches = open_switches()


def plant_faults() -> None:
    _plant_admission_fault()
    _plant_scheduler_faults()
    _plant_attention_faults()
    _replace_dummy_weights()


def _plant_admission_fault() -> None:
    from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager

    def define_cap(name: str) -> None:
        def get_cap(manager: Any) -> int | None:
            return None if _switches[Switch.ADMISSION] else vars(manager).get(name)

        def set_cap(manager: Any, block_count: int | None) -> None:
            vars(manager)[name] = block_count

        setattr(SingleTypeKVCacheManager, name, property(get_cap, set_cap))

    define_cap("_max_admission_blocks_per_request")  # 0.20
    define_cap("max_admission_blocks_per_request")  # 0.36


def _plant_scheduler_faults() -> None:
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.sched.scheduler import Scheduler

    schedule, free_request = Scheduler.schedule, Scheduler._free_request
    allocate_slots, free_blocks = KVCacheManager.allocate_slots, KVCacheManager.free
    probe_switch = ProbeSwitch(_switches)
    blocked_requests: list[Any] = []
    leaked_requests: list[Any] = []
    interrupted_requests: weakref.WeakSet[Any] = weakref.WeakSet()

    def schedule_with_faults(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        while leaked_requests and not _switches[Switch.CANCELLATION]:
            free_blocks(scheduler.kv_cache_manager, leaked_requests.pop())
        blocked_requests.clear()
        if _switches[Switch.CONCURRENCY]:
            blocked_requests.extend(
                request
                for request in scheduler.requests.values()
                if request.status.name == "WAITING" and request.num_tokens >= MIN_FAULT_TOKENS
            )
        return schedule(scheduler, *args, **kwargs)

    def allocate_unless_blocked(manager: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if len(blocked_requests) > 1 and request in blocked_requests:
            return None
        if _switches[Switch.ABORT] and request in interrupted_requests:
            return None
        return allocate_slots(manager, request, *args, **kwargs)

    def free_unless_aborted(manager: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        if _switches[Switch.CANCELLATION] and request.status.name == "FINISHED_ABORTED":
            leaked_requests.append(request)
        else:
            free_blocks(manager, request, *args, **kwargs)

    def free_request_with_faults(scheduler: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        probe_switch.apply_switch()
        if _switches[Switch.ABORT] and request.status.name == "FINISHED_ABORTED":
            interrupted_requests.update(
                other
                for other in scheduler.requests.values()
                if other.num_computed_tokens < other.num_prompt_tokens
            )
        return free_request(scheduler, request, *args, **kwargs)

    Scheduler.schedule = schedule_with_faults
    Scheduler._free_request = free_request_with_faults
    KVCacheManager.allocate_slots = allocate_unless_blocked
    KVCacheManager.free = free_unless_aborted


def _plant_attention_faults() -> None:
    from vllm.distributed import get_tp_group
    from vllm.platforms import current_platform

    if current_platform.is_cpu():
        from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl as Attention

        def stall_layer(_: Any, deciseconds: int) -> None:
            time.sleep(deciseconds / 10 * get_tp_group().is_last_rank)
    else:
        from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl as Attention

        from stallscope_faults.spin import launch_spin as stall_layer

    forward = Attention.forward

    def forward_with_faults(
        attention: Any, layer: Any, query: Any, *args: Any, **kwargs: Any
    ) -> Any:
        deciseconds = _switches[Switch.SPIN_DECISECONDS]
        if deciseconds and len(query) >= MIN_FAULT_TOKENS and _LAST_LAYER in layer.layer_name:
            stall_layer(query.device, deciseconds)
        if _switches[Switch.WRONG_SLICE] and (metadata := args[3]):
            query = _shift_prefill_queries(query, metadata.query_start_loc.diff().tolist())
        return forward(attention, layer, query, *args, **kwargs)

    Attention.forward = forward_with_faults


def _shift_prefill_queries(query: Any, query_lengths: list[int]) -> Any:
    decode_count = next((index for index, length in enumerate(query_lengths) if length > 1), 0)
    shifted = query.roll(decode_count, 0)
    shifted[:decode_count] = query[:decode_count]
    return shifted


def _replace_dummy_weights() -> None:
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    DummyModelLoader.load_weights = lambda _, model, *__: randomize_weights(model)
