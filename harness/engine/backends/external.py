"""Runs a back end's function, and predicts each launch's time from earlier launches."""

import importlib
import pkgutil
import sys
import time
from pathlib import Path
from typing import Any

import torch

from stallscope.harness.engine.backends.call import Attention, AttentionCall
from stallscope.harness.engine.layout import UnsupportedCaseError
from stallscope.harness.engine.observer import Observer
from stallscope.kernels.beacon.writer import Beacon
from stallscope.kernels.interface import Backend
from stallscope.kernels.spec import AttentionSpec, PagedBatch
from stallscope.scenarios.errors import InputError

_SAFETY_FACTOR = 10
_MIN_SUSPICION_SECONDS = {"cuda": 2.0, "cpu": 4.0}
# A launch with fewer query rows is no faster, because reading the keys dominates.
_MIN_EFFECTIVE_ROWS = 128


def import_backend(name: str) -> Attention:
    """Raises `InputError` if it cannot be imported."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        if name == "flash-attn":
            importlib.import_module("flash_attn")
        import_path = name if ":" in name else f"{__package__}.built_in:{name.replace('-', '_')}"
        function: Attention = pkgutil.resolve_name(import_path)
    except (Exception, SystemExit) as error:
        raise InputError(f"backend: {name}: {type(error).__name__}: {error}") from None
    if not callable(function):
        raise InputError(f"backend: {name} is not a function")
    return function


class LaunchTimeEstimator:
    """Keeps the shortest launch time for each layer shape and each power of two of work."""

    def __init__(self) -> None:
        self._shortest_launches: dict[object, dict[int, tuple[float, int]]] = {}

    def record_launch(self, shape: object, work: int, seconds: float) -> None:
        launches, bucket = self._shortest_launches.setdefault(shape, {}), work.bit_length()
        launches[bucket] = min(launches.get(bucket, (seconds, work)), (seconds, work))

    def predict_seconds(self, shape: object, work: int) -> float:
        """The least upper bound that an earlier launch gives when scaled linearly to `work`."""
        launches = self._shortest_launches.get(shape, {}).values()
        return min(
            (seconds * max(work / earlier_work, 1) for seconds, earlier_work in launches), default=0
        )


class ExternalBackend(Backend):
    """Replaces attention only. `native_backend` does the norms, RoPE and the cache write."""

    def __init__(
        self,
        name: str,
        native_backend: Backend,
        estimator: LaunchTimeEstimator,
        beacon: Beacon,
        observer: Observer,
    ) -> None:
        self._native_backend = native_backend
        self._name = name
        self._function = import_backend(name)
        self._estimator = estimator
        self._beacon = beacon
        self._observer = observer

    def get_attention_kernel_names(self) -> list[str]:
        return [self._name]

    def write_cache(self, *args: Any, **kwargs: Any) -> None:
        self._native_backend.write_cache(*args, **kwargs)

    def compute_attention(
        self,
        q: torch.Tensor,
        k_cache: torch.Tensor,
        v_cache: torch.Tensor,
        out: torch.Tensor,
        batch: PagedBatch,
        spec: AttentionSpec,
    ) -> None:
        shape = (self._name, q.shape[1:], v_cache.shape[1:], q.dtype, spec.window, spec.chunk_size)
        # Counts masked keys too, because some kernels do not skip them.
        lengths = zip(batch.query_lens, batch.kv_lens, strict=True)
        work = sum(max(rows, _MIN_EFFECTIVE_ROWS) * keys for rows, keys in lengths)
        predicted_seconds = self._estimator.predict_seconds(shape, work)
        suspicion_seconds = (
            _MIN_SUSPICION_SECONDS[q.device.type] + _SAFETY_FACTOR * predicted_seconds
        )
        queries = (batch.kv_lens[-1] - batch.query_lens[-1], batch.kv_lens[-1] - 1)

        _synchronize_device(q.device)
        started_at = time.monotonic()
        with self._observer.track_external_launch(
            self._name, self._beacon.layer, queries, predicted_seconds, suspicion_seconds
        ):
            try:
                output = self._function(
                    AttentionCall(q, k_cache, v_cache, batch, spec, self._beacon)
                )
            except NotImplementedError as reason:
                raise UnsupportedCaseError(f"the back end cannot run this: {reason}") from None
            self._observer.record_external_return()
            _synchronize_device(q.device)
        self._estimator.record_launch(shape, work, time.monotonic() - started_at)
        if not isinstance(output, torch.Tensor) or output.shape != out.shape:
            actual = (
                tuple(output.shape) if isinstance(output, torch.Tensor) else type(output).__name__
            )
            raise TypeError(f"{self._name} returned {actual}, not a tensor of {tuple(out.shape)}")
        out.copy_(output)


def _synchronize_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
