"""Wraps the server's functions so that no failure of the probe reaches the server."""

import functools
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .segment import UnsupportedError, get_segment

Callback = Callable[..., Any]

_ABSENT = object()
hook_groups: "weakref.WeakSet[HookGroup]" = weakref.WeakSet()
"""Weak, so that the probe does not keep a discarded engine and its GPU memory alive."""


class HookGroup:
    """Hooks that publish one kind of evidence. The first exception disables them all.

    A group with `is_inherited` keeps no reference to the segment, so it also works after a fork.
    """

    def __init__(self, name: str, is_inherited: bool = False) -> None:
        self.name = name
        self.is_inherited = is_inherited
        self.is_enabled = True
        self.on_disable: Callable[[], object] | None = None
        self._patches: list[tuple[Any, str, Any, Callback]] = []
        duplicates = [group for group in hook_groups if group.name == name and group.is_enabled]
        hook_groups.add(self)
        if duplicates and not is_inherited:
            for group in (*duplicates, self):
                group.disable(UnsupportedError("the process runs more than one engine"))

    def run(self, function: Callback, *args: Any) -> Any:
        """Returns `function(*args)`, or None if it fails or the group is disabled."""
        if self.is_enabled:
            try:
                return function(*args)
            except Exception as error:
                self.disable(error)
        return None

    def wrap(
        self,
        owner: Any,
        attribute: str,
        before: Callback | None = None,
        after: Callback | None = None,
        on_error: Callable[[], object] | None = None,
    ) -> None:
        """`before` gets the call's arguments; `after` gets its result and then its arguments."""
        original = getattr(owner, attribute)

        def call_with_hooks(*args: Any, **kwargs: Any) -> Any:
            if before and self.is_enabled:
                try:
                    before(*args, **kwargs)
                except Exception as error:
                    self.disable(error)
            try:
                result = original(*args, **kwargs)
            except BaseException:
                if on_error:
                    self.run(on_error)
                raise
            if after and self.is_enabled:
                try:
                    after(result, *args, **kwargs)
                except Exception as error:
                    self.disable(error)
            return result

        self.replace(owner, attribute, call_with_hooks)

    def replace(self, owner: Any, attribute: str, wrapper: Callback) -> None:
        """`owner` is a module, a class or an instance."""
        functools.update_wrapper(wrapper, getattr(owner, attribute))
        self._patches.append((owner, attribute, vars(owner).get(attribute, _ABSENT), wrapper))
        setattr(owner, attribute, wrapper)

    def remove_wrappers(self) -> None:
        """Leaves any wrapper that other code has wrapped in turn."""
        for owner, attribute, original, wrapper in reversed(self._patches):
            if vars(owner).get(attribute) is wrapper:
                if original is _ABSENT:
                    delattr(owner, attribute)
                else:
                    setattr(owner, attribute, original)

    def restore_wrappers(self) -> None:
        for owner, attribute, original, wrapper in self._patches:
            if self.is_enabled and vars(owner).get(attribute, _ABSENT) is original:
                setattr(owner, attribute, wrapper)

    def disable(self, error: Exception) -> None:
        if not self.is_enabled:
            return
        self.is_enabled = False
        with suppress(Exception):
            segment = get_segment()
            # Other exceptions' messages may quote a request.
            is_safe = isinstance(error, AttributeError | UnsupportedError)
            reason = f"{error}"[:200] if is_safe else type(error).__name__
            segment.status["disabled_hooks"].append({"name": self.name, "reason": reason})
            # The field of the same name tells the reader whether the group's counters are valid.
            segment.status.pop(self.name, None)
            segment.update_status()
            if self.on_disable:
                self.on_disable()
            self.remove_wrappers()


def _disable_parent_groups() -> None:
    for group in hook_groups:
        group.is_enabled &= group.is_inherited


os.register_at_fork(after_in_child=_disable_parent_groups)
