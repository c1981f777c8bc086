"""Attaches to each SGLang scheduler process, which also runs one rank of the model."""

from types import ModuleType
from typing import Any

from . import environment
from .hooks import HookGroup
from .imports import call_after_import
from .phases import install_phase_hooks
from .segment import get_segment
from .sglang_scheduler import SglangSchedulerHooks
from .stream import MAX_DECODE_QUERY_TOKENS, StreamTracker

_MANAGERS = "sglang.srt.managers"


def install_hooks() -> None:
    HookGroup("command", is_inherited=True).run(environment.publish_command, "sglang")
    process_group = HookGroup("scheduler process", is_inherited=True)
    pause_group = HookGroup("pause", is_inherited=True)
    sleep_group = HookGroup("sleep", is_inherited=True)

    def publish_pause(_: Any, scheduler: Any, *__: Any, **___: Any) -> None:
        get_segment().set_phase("pause", bool(scheduler._engine_paused))

    def publish_sleep(_: Any, updater: Any, *__: Any, **___: Any) -> None:
        get_segment().set_phase("sleep", bool(updater.offload_tags))

    def hook_scheduler(module: ModuleType) -> None:
        process_group.wrap(
            module.Scheduler,
            "__init__",
            before=lambda *_, **__: install_phase_hooks(),
            after=_attach_scheduler,
        )

    # These are hooked on the classes, since the constructor binds them into a dispatch table.
    def hook_pause(module: ModuleType) -> None:
        for method in ("continue_generation", "pause_generation"):
            pause_group.wrap(module.Scheduler, method, after=publish_pause)

    def hook_sleep(module: ModuleType) -> None:
        for method in ("resume_memory_occupation", "release_memory_occupation"):
            sleep_group.wrap(module.SchedulerWeightUpdaterManager, method, after=publish_sleep)

    call_after_import(f"{_MANAGERS}.scheduler", lambda m: process_group.run(hook_scheduler, m))
    call_after_import(f"{_MANAGERS}.scheduler", lambda m: pause_group.run(hook_pause, m))
    call_after_import(
        f"{_MANAGERS}.scheduler_components.weight_updater", lambda m: sleep_group.run(hook_sleep, m)
    )


def _attach_scheduler(_: None, scheduler: Any, *__: Any, **___: Any) -> None:
    HookGroup("environment", is_inherited=True).run(_publish_environment, scheduler)
    ranks = scheduler.ps
    replica = ranks.dp_rank or 0
    step_group = HookGroup("steps")
    step_group.run(_hook_steps, step_group, scheduler, replica)
    # Every rank of a replica runs a copy of the same scheduler.
    if not (ranks.attn_tp_rank or ranks.attn_cp_rank or ranks.pp_rank):
        group = HookGroup("scheduler")
        group.run(SglangSchedulerHooks, group, scheduler, replica)


def _publish_environment(scheduler: Any) -> None:
    collect = environment.collect_settings
    environment.publish_versions("sglang")
    settings = {
        **collect(scheduler.model_config, "context_len", "dtype", "quantization"),
        **collect(
            scheduler,
            "page_size",
            "max_total_num_tokens",
            "max_running_requests",
            "chunked_prefill_size",
            "enable_overlap",
            "schedule_policy",
        ),
        **collect(
            scheduler.server_args, "attention_backend", "kv_cache_dtype", "disable_radix_cache"
        ),
        **collect(scheduler.ps, "tp_size", "pp_size", "dp_size"),
    }
    environment.publish_model(scheduler.model_config.hf_config, settings)


def _hook_steps(group: HookGroup, scheduler: Any, replica: int) -> None:
    runner, ranks = scheduler.tp_worker.model_runner, scheduler.ps
    rank = ranks.pp_rank * ranks.tp_size + ranks.tp_rank
    stream = StreamTracker(str(runner.device), rank, replica, ranks.pp_rank)
    group.on_disable = stream.stop_marking

    def start_step(forward_batch: Any, *_: Any, **__: Any) -> None:
        request_count = forward_batch.batch_size
        if forward_batch.forward_mode.is_extend() and (counts := forward_batch.extend_seq_lens_cpu):
            prefixes = forward_batch.extend_prefix_lens_cpu or [0] * len(counts)
            context_tokens = max(map(sum, zip(prefixes, counts, strict=False)))
            has_prefill = max(counts) > MAX_DECODE_QUERY_TOKENS
            stream.start_step(request_count, sum(counts), context_tokens, has_prefill)
        else:
            lengths = forward_batch.seq_lens_cpu
            context_tokens = 0 if lengths is None else max(lengths.tolist(), default=0)
            stream.start_step(request_count, request_count, context_tokens, False)

    group.wrap(runner, "forward", start_step, stream.end_step, stream.end_step)
    stream.attention_group.run(_hook_attention, stream, runner)


def _hook_attention(stream: StreamTracker, runner: Any) -> None:
    indices = {
        id(module): stream.add_layer(
            module.layer_id, module.tp_q_head_num, module.qk_head_dim, module.sliding_window_size
        )
        for module in runner.model.modules()
        if any(base.__name__ == "RadixAttention" for base in type(module).__mro__)
    }
    stream.publish_layers()

    def get_layer_index(*args: Any, **kwargs: Any) -> int:
        layer = args[3] if len(args) > 3 else kwargs["layer"]
        if id(layer) not in indices:  # Linear attention shares the back end.
            indices[id(layer)] = stream.add_layer(layer.layer_id, None, None, None)
            stream.publish_layers()
        return indices[id(layer)]

    stream.wrap_attention(runner.attn_backend, "forward", get_layer_index)
