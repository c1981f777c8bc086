"""Runs a function in a forked process."""

import os
import traceback
from collections.abc import Callable


def fork_child(run_child: Callable[[], None]) -> int:
    """Returns the child's pid. It exits with 0 if `run_child` returns and 1 if it raises."""
    if pid := os.fork():
        return pid
    try:
        run_child()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
