"""Publishes the phases in which a healthy worker finishes no step."""

from types import ModuleType
from typing import Any

from .hooks import HookGroup
from .imports import call_after_import
from .segment import get_segment

_PHASE_FUNCTIONS = (
    ("compile", "triton.runtime.jit", "JITFunction._do_compile"),
    ("compile", "triton.runtime.build", "_build"),
    ("compile", "torch._dynamo.convert_frame", "_compile"),
    ("compile", "torch.utils.cpp_extension", "_run_ninja_build"),
    ("compile", "flashinfer.jit.core", "run_ninja"),
    ("compile", "tvm_ffi.cpp.extension", "build_ninja"),
    ("autotune", "triton.runtime.autotuner", "Autotuner._bench"),
    ("autotune", "torch._inductor.runtime.triton_heuristics", "CachingAutotuner.bench"),
    ("autotune", "flashinfer.autotuner", "AutoTuner._profile_single_kernel"),
)
_is_installed = False


def install_phase_hooks() -> None:
    """Hooks each library if and when the server imports it."""
    global _is_installed
    if not _is_installed:
        _is_installed = True
        for phase, module_name, path in _PHASE_FUNCTIONS:
            _hook_function(phase, module_name, path, path)
        _hook_function(
            "graph_capture", "torch.cuda.graphs", "CUDAGraph.capture_begin", "CUDAGraph.capture_end"
        )


def _hook_function(phase: str, module_name: str, start_path: str, end_path: str) -> None:
    """The phase lasts from a call of `start_path` to the return of `end_path`."""
    group = HookGroup(f"{phase} ({module_name})", is_inherited=True)

    def enter_phase(*_: Any, **__: Any) -> None:
        get_segment().add_phase_depth(phase, 1)

    def leave_phase(*_: Any, **__: Any) -> None:
        get_segment().add_phase_depth(phase, -1)

    def wrap_functions(module: ModuleType) -> None:
        start, end = _resolve_path(module, start_path), _resolve_path(module, end_path)
        if start == end:
            group.wrap(*start, before=enter_phase, after=leave_phase, on_error=leave_phase)
        else:
            group.wrap(*end, after=leave_phase, on_error=leave_phase)
            group.wrap(*start, before=enter_phase, on_error=leave_phase)

    call_after_import(module_name, lambda module: group.run(wrap_functions, module))


def _resolve_path(module: ModuleType, path: str) -> tuple[Any, str]:
    class_name, _, attribute = path.rpartition(".")
    return (getattr(module, class_name) if class_name else module), attribute
