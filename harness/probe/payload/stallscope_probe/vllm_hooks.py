"""Attaches to vLLM's engine core and workers once each has been constructed.

The hooks go on instances, so they also cover a custom scheduler, either model runner, and any
plugin that patches the classes.
"""

import re
from types import ModuleType
from typing import Any

from . import environment
from .hooks import HookGroup
from .imports import call_after_import
from .phases import install_phase_hooks
from .segment import get_segment
from .stream import MAX_DECODE_QUERY_TOKENS, StreamTracker
from .vllm_scheduler import VllmSchedulerHooks

_ATTENTION_METHODS = ("forward", "forward_mha", "forward_mqa")
_LAYER_NUMBER = re.compile(r"\.(\d+)(?:\.|$)")


def install_hooks() -> None:
    HookGroup("command", is_inherited=True).run(environment.publish_command, "vllm")
    engine_group = HookGroup("engine core", is_inherited=True)
    worker_group = HookGroup("worker", is_inherited=True)

    def hook_engine_core(module: ModuleType) -> None:
        engine_group.wrap(module.EngineCore, "__init__", after=_attach_engine_core)

    def hook_worker(module: ModuleType) -> None:
        worker_group.wrap(module.WorkerWrapperBase, "init_device", after=_attach_worker)

    call_after_import("vllm.v1.engine.core", lambda m: engine_group.run(hook_engine_core, m))
    call_after_import("vllm.v1.worker.worker_base", lambda m: worker_group.run(hook_worker, m))


def _attach_engine_core(_: None, core: Any, *__: Any, **___: Any) -> None:
    HookGroup("environment", is_inherited=True).run(_publish_environment, core.vllm_config)
    group = HookGroup("scheduler")
    group.run(VllmSchedulerHooks, group, core.scheduler, _get_replica(core.vllm_config))


def _publish_environment(config: Any) -> None:
    collect = environment.collect_settings
    environment.publish_versions("vllm")
    settings = {
        **collect(config.model_config, "max_model_len", "dtype", "enforce_eager", "quantization"),
        **collect(
            config.cache_config,
            "block_size",
            "num_gpu_blocks",
            "cache_dtype",
            "enable_prefix_caching",
        ),
        **collect(
            config.scheduler_config,
            "max_num_batched_tokens",
            "max_num_seqs",
            "enable_chunked_prefill",
            "async_scheduling",
            "policy",
        ),
        **collect(
            config.parallel_config,
            "tensor_parallel_size",
            "pipeline_parallel_size",
            "data_parallel_size",
        ),
        **collect(config.compilation_config, "cudagraph_mode"),
    }
    environment.publish_model(config.model_config.hf_config, settings)


def _get_replica(config: Any) -> int:
    parallel = config.parallel_config
    return int(getattr(parallel, "data_parallel_index", parallel.data_parallel_rank))


def _attach_worker(_: None, wrapper: Any) -> None:
    worker = wrapper.worker
    install_phase_hooks()
    sleep_group, step_group = HookGroup("sleep"), HookGroup("steps")

    def hook_sleep() -> None:
        segment = get_segment()
        if hasattr(worker, "sleep"):
            sleep_group.wrap(
                worker,
                "sleep",
                before=lambda *_, **__: segment.set_phase("sleep", True),
                on_error=lambda: segment.set_phase("sleep", False),
            )
            sleep_group.wrap(
                worker, "wake_up", after=lambda *_, **__: segment.set_phase("sleep", False)
            )

    stream: StreamTracker | None = None

    def hook_steps(*_: Any, **__: Any) -> None:
        nonlocal stream
        stream = stream or _hook_steps(step_group, worker)

    sleep_group.run(hook_sleep)
    # By then compilation and graph capture are over, so neither sees the attention hooks.
    step_group.run(lambda: step_group.wrap(worker, "compile_or_warm_up_model", after=hook_steps))


def _hook_steps(group: HookGroup, worker: Any) -> StreamTracker:
    config = worker.vllm_config
    parallel = config.parallel_config
    stage = (
        worker.rank % parallel.world_size * parallel.pipeline_parallel_size // parallel.world_size
    )
    stream = StreamTracker(
        config.device_config.device_type, worker.rank, _get_replica(config), stage
    )
    group.on_disable = stream.stop_marking

    def start_step(scheduler_output: Any, *_: Any, **__: Any) -> None:
        if not (query_tokens := scheduler_output.total_num_scheduled_tokens):
            return
        counts, cached = (
            scheduler_output.num_scheduled_tokens,
            scheduler_output.scheduled_cached_reqs,
        )
        new_requests = scheduler_output.scheduled_new_reqs
        if query_tokens == len(counts) and not new_requests:
            stream.start_step(
                query_tokens, query_tokens, max(cached.num_computed_tokens) + 1, False
            )
            return
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=False))
        computed.update((request.req_id, request.num_computed_tokens) for request in new_requests)
        context_tokens = max(computed.get(key, 0) + count for key, count in counts.items())
        has_prefill = max(counts.values()) > MAX_DECODE_QUERY_TOKENS
        stream.start_step(len(counts), query_tokens, context_tokens, has_prefill)

    def end_step_unless_sampling(output: Any, *_: Any, **__: Any) -> None:
        # None means that `sample_tokens` follows, but an earlier pipeline stage has none to run.
        if output is not None or stage < parallel.pipeline_parallel_size - 1:
            stream.end_step()

    group.wrap(worker, "execute_model", start_step, end_step_unless_sampling, stream.end_step)
    group.wrap(worker, "sample_tokens", after=stream.end_step, on_error=stream.end_step)
    stream.attention_group.run(_hook_attention, stream, config)
    return stream


def _hook_attention(stream: StreamTracker, config: Any) -> None:
    for name, layer in config.compilation_config.static_forward_context.items():
        implementation = getattr(layer, "impl", None)
        if implementation is None or not hasattr(layer, "num_heads"):
            continue
        number = _LAYER_NUMBER.search(name)
        index = stream.add_layer(
            int(number[1]) if number else None,
            layer.num_heads,
            getattr(layer, "head_size", None),
            getattr(layer, "sliding_window", None),
        )
        for method in _ATTENTION_METHODS:
            if hasattr(implementation, method):
                stream.wrap_attention(implementation, method, lambda *_, _index=index, **__: _index)
    stream.publish_layers()
