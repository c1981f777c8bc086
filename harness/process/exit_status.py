"""How a process ended, in words."""

import signal


def describe_exit(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with code {returncode}"
    names = {known.value: known.name for known in signal.Signals}
    return f"was killed by {names.get(-returncode, f'signal {-returncode}')}"
