"""A pool is the set of devices on which a run's cases can execute."""

from collections.abc import Callable
from dataclasses import dataclass
from threading import Event
from typing import Self

from stallscope.harness.targets.base import Target


class TargetLostError(Exception):
    """The target's machine became unavailable, which says nothing about the running case."""


@dataclass(frozen=True)
class DeviceSlot:
    name: str
    open_target: Callable[[Event], Target]
    """Raises `RunCancelledError` if the event is set while it waits."""


@dataclass(frozen=True)
class DevicePool:
    first_target: Target
    """The first slot's target, already open. The plan is made for it."""
    list_slots: Callable[[int], list[DeviceSlot]]
    """Takes the maximum number of slots."""

    @classmethod
    def from_target(cls, name: str, target: Target) -> Self:
        return cls(target, lambda _: [DeviceSlot(name, lambda _: target)])
