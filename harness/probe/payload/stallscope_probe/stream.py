"""Publishes how far a rank's stream has run.

After a step, and around each attention call of a prefill, the host enqueues a 32-bit write of a
sequence number to the segment. The GPU performs it once all earlier work on the stream is complete.
Nothing is enqueued during graph capture, so the server's CUDA graphs are unchanged.
"""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from . import layout
from .hooks import HookGroup
from .segment import Segment, UnsupportedError, get_segment

MAX_DECODE_QUERY_TOKENS = 16
"""A longer query is a prefill. Speculative decoding gives a decode step more than one token."""
_MIN_START_MARKER_TOKENS = 1024
_CU_MEMHOSTREGISTER_PORTABLE_DEVICEMAP = 3

MarkerWriter = Callable[[int, int], None]
"""Takes the index of a marker word, and a sequence number."""


def _create_host_writer(segment: Segment) -> MarkerWriter:
    markers = segment.get_region(layout.MARKERS_OFFSET).cast("I")

    def write_marker(index: int, number: int) -> None:
        markers[index] = number & layout.MARKER_MASK

    return write_marker


def _create_cuda_writer(segment: Segment, torch: Any) -> MarkerWriter:
    def check_result(function_name: str, result: int) -> None:
        if result:
            raise UnsupportedError(f"{function_name} returned CUDA error {result}")

    driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    page = ctypes.c_void_p(segment.address + layout.MARKERS_OFFSET)
    size, flags = ctypes.c_size_t(mmap.PAGESIZE), _CU_MEMHOSTREGISTER_PORTABLE_DEVICEMAP
    check_result("cuMemHostRegister", driver.cuMemHostRegister_v2(page, size, flags))
    pointer = ctypes.c_uint64()
    result = driver.cuMemHostGetDevicePointer_v2(ctypes.byref(pointer), page, 0)
    check_result("cuMemHostGetDevicePointer", result)
    write_value = driver.cuStreamWriteValue32_v2
    write_value.argtypes = [ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint32, ctypes.c_uint32]
    device_address, device_index = pointer.value, torch.cuda.current_device()
    get_stream = torch._C._cuda_getCurrentRawStream
    is_capturing = torch._C._cuda_isCurrentStreamCapturing
    write_from_host = _create_host_writer(segment)

    def write_marker(index: int, number: int) -> None:
        if is_capturing():  # Captured work does not run, so it is not pending.
            write_from_host(index, number)
        elif result := write_value(
            get_stream(device_index), device_address + 4 * index, number & layout.MARKER_MASK, 0
        ):
            check_result("cuStreamWriteValue32", result)

    return write_marker


class StreamTracker:
    def __init__(self, device_type: str, rank: int, replica: int, pipeline_stage: int) -> None:
        segment = get_segment()
        torch: Any = sys.modules["torch"]
        gpu_uuid = None
        self._is_synchronous = device_type == "cpu"
        if self._is_synchronous:
            self._write_marker = _create_host_writer(segment)
        elif device_type == "cuda" and torch.version.cuda:
            self._write_marker = _create_cuda_writer(segment, torch)
            gpu_uuid = f"GPU-{torch.cuda.get_device_properties(torch.cuda.current_device()).uuid}"
        else:
            raise UnsupportedError(f"device type {device_type} is neither the CPU nor NVIDIA CUDA")
        self._is_tracing: Callable[[], bool] = torch.compiler.is_dynamo_compiling
        self._segment, self._words = segment, segment.words
        self._steps = segment.get_region(layout.STEPS_OFFSET)
        self._calls = segment.get_region(layout.CALLS_OFFSET).cast("H")
        self._layers: list[dict[str, int | None]] = []
        self._is_step_open = False
        self._mark_level = layout.MARK_STEP
        self.attention_group = HookGroup("attention")
        identity = {"rank": rank, "replica": replica, "pipeline_stage": pipeline_stage}
        segment.update_status(steps={**identity, "gpu_uuid": gpu_uuid})

    def start_step(
        self, request_count: int, query_tokens: int, context_tokens: int, has_prefill: bool
    ) -> None:
        if self._is_step_open:
            self.end_step()
        # A decode step on a GPU is too short for a marker in each layer.
        if self._is_synchronous or (has_prefill and query_tokens >= _MIN_START_MARKER_TOKENS):
            self._mark_level = layout.MARK_CALL_STARTS_AND_ENDS
        elif has_prefill:
            self._mark_level = layout.MARK_CALL_ENDS
        words = self._words
        step = words[layout.STEPS_STARTED] + 1
        layout.STEP_ENTRY.pack_into(
            self._steps,
            step % layout.STEP_CAPACITY * layout.STEP_ENTRY.size,
            step,
            monotonic_ns(),
            words[layout.CALLS_STARTED],
            self._mark_level,
            request_count,
            query_tokens,
            context_tokens,
        )
        words[layout.STEPS_STARTED] = step
        self._is_step_open = True

    def end_step(self, *_: Any, **__: Any) -> None:
        if self._is_step_open:
            self._is_step_open, self._mark_level = False, layout.MARK_STEP
            step = self._words[layout.STEPS_STARTED]
            self._write_marker(layout.STEPS_COMPLETED, step)
            self._words[layout.STEPS_ENQUEUED] = step

    def stop_marking(self) -> None:
        self._mark_level = layout.MARK_STEP

    def add_layer(
        self, layer: int | None, head_count: Any, head_size: Any, window_tokens: Any
    ) -> int:
        """Returns the index of the layer's shape."""
        shape = {"head_count": head_count, "head_size": head_size, "window_tokens": window_tokens}
        known = {name: size for name, size in shape.items() if isinstance(size, int) and size > 0}
        self._layers.append({"layer": layer, **known})
        return len(self._layers) - 1

    def publish_layers(self) -> None:
        if not self._layers:
            raise UnsupportedError("the model has no attention layer of a known kind")
        self._segment.update_status(layers=self._layers)

    def wrap_attention(
        self, owner: Any, attribute: str, get_layer_index: Callable[..., int]
    ) -> None:
        """`get_layer_index` takes the call's arguments, and returns a result of `add_layer`."""
        original, is_tracing = getattr(owner, attribute), self._is_tracing
        run = self.attention_group.run

        def call_with_markers(*args: Any, **kwargs: Any) -> Any:
            # Dynamo folds the first test to True, so it traces `original` and adds no guard.
            if is_tracing() or not self._mark_level:
                return original(*args, **kwargs)
            call = run(self._start_call, get_layer_index, args, kwargs)
            result = original(*args, **kwargs)
            run(self._end_call, call)
            return result

        self.attention_group.replace(owner, attribute, call_with_markers)

    def _start_call(self, get_layer_index: Callable[..., int], args: Any, kwargs: Any) -> int:
        call: int = self._words[layout.CALLS_STARTED] + 1
        self._calls[call % layout.CALL_CAPACITY] = get_layer_index(*args, **kwargs)
        self._words[layout.CALLS_STARTED] = call
        if self._mark_level == layout.MARK_CALL_STARTS_AND_ENDS:
            self._write_marker(layout.CALLS_REACHED, call)
        return call

    def _end_call(self, call: int) -> None:
        self._write_marker(layout.CALLS_COMPLETED, call)
        self._words[layout.CALLS_ENQUEUED] = call
