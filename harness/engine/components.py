"""The engine components that a fault can replace. The defaults are the healthy engine."""

from dataclasses import dataclass, field

from stallscope.harness.engine.policy import SchedulerPolicy
from stallscope.kernels.interface import KernelComponents


@dataclass(frozen=True)
class EngineComponents:
    policy: SchedulerPolicy = field(default_factory=SchedulerPolicy)
    kernels: KernelComponents = field(default_factory=KernelComponents)
    needs_gpu: bool = False
