"""Loads stallscope's probe, then the sitecustomize module that this one shadows, if any."""

# pathlib would delay the start of every Python process.
# ruff: noqa: PTH100, PTH120
import os
import sys


def _install_probe() -> None:
    try:
        from stallscope_probe import imports  # type: ignore[import-not-found]

        imports.watch_server_imports()
    except Exception:  # A Python before 3.10 runs without the probe.
        pass


def _run_shadowed_module() -> None:
    # Only later entries are searched, so two copies of this module cannot call each other forever.
    directory = os.path.dirname(os.path.abspath(__file__))
    entries = [os.path.abspath(entry) for entry in sys.path]
    later_entries = entries[entries.index(directory) :] if directory in entries else []
    later_entries = [entry for entry in later_entries if entry != directory]
    for finder in sys.meta_path:
        if getattr(finder, "__name__", None) == "PathFinder":
            spec = finder.find_spec("sitecustomize", later_entries)
            if spec and spec.loader:
                from importlib.util import module_from_spec

                module = sys.modules["sitecustomize"] = module_from_spec(spec)
                spec.loader.exec_module(module)
            return


_install_probe()
_run_shadowed_module()
