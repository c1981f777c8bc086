"""Makes a server's Python load the probe. `watch` imports this before it starts its command."""

import os
from collections.abc import Mapping

# Not pathlib, whose import would delay the start of a watched command.
PAYLOAD_DIRECTORY = os.path.join(os.path.dirname(__file__), "payload")  # noqa: PTH118, PTH120


def build_probe_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns `environment` with the probe first on PYTHONPATH. No file is created."""
    entries = filter(None, (PAYLOAD_DIRECTORY, environment.get("PYTHONPATH")))
    return {**environment, "PYTHONPATH": os.pathsep.join(entries)}
