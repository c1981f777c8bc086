"""The collectors that every target gets, in order. Only owned processes are paused or ended."""

from stallscope.harness.watchdog.collectors.base import (
    CollectionContext,
    EvidenceCollector,
    EvidenceUnavailableError,
)
from stallscope.harness.watchdog.collectors.core_dump import collect_core_dump
from stallscope.harness.watchdog.collectors.native_stacks import collect_native_stacks
from stallscope.harness.watchdog.collectors.process_state import (
    collect_process_state,
    collect_stack_dump,
)
from stallscope.harness.watchdog.collectors.ranks import collect_ranks


def _require_gpu_sample(context: CollectionContext) -> None:
    if context.access and context.access.gpu and not context.window.last.gpu:
        raise EvidenceUnavailableError(context.access.gpu.problem)


COLLECTORS = (
    EvidenceCollector("GPU samples", "read_only", _require_gpu_sample),
    EvidenceCollector("process state", "read_only", collect_process_state),
    EvidenceCollector("ranks", "read_only", collect_ranks),
    EvidenceCollector("stack dump", "pauses", collect_stack_dump),
    EvidenceCollector("native stacks", "pauses", collect_native_stacks),
    EvidenceCollector("CUDA core dump", "terminates", collect_core_dump),
)
