"""Calls a function once a module has been imported.

Every Python process with the probe on its path loads this module, so it imports nothing.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_callbacks: "dict[str, list[Callable[[ModuleType], None]]]" = {}


class _ImportObserver:
    """Lets the other finders locate a module, and extends its loader's `exec_module`."""

    def __init__(self) -> None:
        self._active_names: set[str] = set()

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        # Another observer of this kind may delegate back to this one.
        if name not in _callbacks or name in self._active_names:
            return None
        self._active_names.add(name)
        try:
            for finder in sys.meta_path:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    _observe_loader(spec.loader)
                    return spec
            return None
        finally:
            self._active_names.discard(name)


def _observe_loader(loader: "Any") -> None:
    def execute_and_notify(module: "ModuleType") -> None:
        execute(module)
        for callback in _callbacks.pop(module.__name__, ()):
            _run_callback(callback, module)

    try:
        execute = loader.exec_module
        loader.exec_module = execute_and_notify
    except (AttributeError, TypeError):
        pass


def _run_callback(callback: "Callable[[ModuleType], None]", module: "ModuleType") -> None:
    try:  # noqa: SIM105
        callback(module)
    except Exception:
        pass


def call_after_import(name: str, callback: "Callable[[ModuleType], None]") -> None:
    """Never imports `name`. An exception from `callback` does not reach the importer."""
    if name in sys.modules:
        _run_callback(callback, sys.modules[name])
    else:
        _callbacks.setdefault(name, []).append(callback)


def watch_server_imports() -> None:
    is_installed = any(isinstance(finder, _ImportObserver) for finder in sys.meta_path)
    if is_installed or sys.version_info < (3, 10):
        return
    sys.meta_path.insert(0, _ImportObserver())
    call_after_import("vllm", _install_vllm_hooks)
    call_after_import("sglang", _install_sglang_hooks)


def _install_vllm_hooks(_: "ModuleType") -> None:
    from . import vllm_hooks

    vllm_hooks.install_hooks()


def _install_sglang_hooks(_: "ModuleType") -> None:
    from . import sglang_hooks

    sglang_hooks.install_hooks()
