"""Faults for SGLang 0.5.17 with the Triton attention back end.

ADMISSION  Admission keeps a reservation of most of the pool that no request holds, so a prompt that
           passes the length check may never fit.
SPIN       The last layer spins in a step of MIN_FAULT_TOKENS or more.
"""

from typing import Any

from stallscope_faults.switches import MIN_FAULT_TOKENS, ProbeSwitch, Switch, open_switches
from stallscope_faults.weights import randomize_weights

_RESERVED_FRACTION = 13 / 15
_LAST_LAYER = 5
_switches = open_switches()


def plant_faults() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    probe_switch = ProbeSwitch(_switches)

    def initialize_with_reservation(initialize: Any, adder: Any, *args: Any, **kwargs: Any) -> None:
        initialize(adder, *args, **kwargs)
        if _switches[Switch.ADMISSION]:
            pool_tokens = adder.token_to_kv_pool_allocator.size
            adder.rem_total_token_offset += round(_RESERVED_FRACTION * pool_tokens)

    def reset_when_idle(on_idle: Any, scheduler: Any) -> None:
        # Only a finishing request clears this flag, so the stall would outlast its cause.
        scheduler.running_batch.batch_is_full = False
        probe_switch.apply_switch()
        on_idle(scheduler)

    def extend_with_spin(extend: Any, backend: Any, query: Any, *args: Any, **kwargs: Any) -> Any:
        deciseconds = _switches[Switch.SPIN_DECISECONDS]
        if deciseconds and len(query) >= MIN_FAULT_TOKENS and args[2].layer_id == _LAST_LAYER:
            from stallscope_faults.spin import launch_spin

            launch_spin(query.device, deciseconds)
        return extend(backend, query, *args, **kwargs)

    for target, hook in {
        "managers.schedule_policy.PrefillAdder.__init__": initialize_with_reservation,
        "managers.scheduler.Scheduler.on_idle": reset_when_idle,
        "layers.attention.triton_backend.TritonAttnBackend.forward_extend": extend_with_spin,
        "model_loader.loader.initialize_dummy_weights": lambda _, model: randomize_weights(model),
    }.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)
