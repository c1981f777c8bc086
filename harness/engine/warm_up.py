"""Short versions of a case, which load the same kernels and libraries."""

from collections.abc import Callable

from stallscope.harness.engine.layout import Layout
from stallscope.harness.engine.observer import Observer
from stallscope.harness.engine.policy import SchedulerPolicy
from stallscope.harness.engine.stack import LayerStack
from stallscope.kernels.beacon.writer import Beacon
from stallscope.kernels.interface import Backend
from stallscope.scenarios.cases import Case
from stallscope.scenarios.schema import EngineSettings, Neighbour

WARM_UP_TOKENS = 40


def make_warm_up_case(case: Case, tokens: int = WARM_UP_TOKENS, seed: int = 0) -> Case:
    """A neighbour loads our decode kernels. A back end is not called for decode unnecessarily."""
    settings = EngineSettings(
        dtype=case.engine.dtype,
        block_size=case.engine.block_size,
        tensor_parallel=case.engine.tensor_parallel,
        neighbours=() if case.backend else (Neighbour(tokens=2, decode_tokens=1),),
    )
    return Case(
        scenario="warm-up",
        mode="single",
        tokens=tokens,
        model=case.model,
        layers=case.layers,
        backend=case.backend,
        seed=seed,
        engine=settings,
    )


def run_warm_up_case(
    warm_up: Case, backend: Backend, beacon: Beacon, record_slab: Callable[[], None] = lambda: None
) -> None:
    layout = Layout(warm_up, SchedulerPolicy())
    stack = LayerStack(layout, backend, beacon, record_slab)
    layout.create_driver(Observer()).run_trace(stack.run_step)
