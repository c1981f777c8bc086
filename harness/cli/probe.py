"""stallscope probe"""

from pathlib import Path
from typing import Annotated

import typer


def probe(
    directory: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="Created if it does not exist.", show_default=False),
    ],
) -> None:
    """Write the probe for a vLLM or SGLang server that you start yourself."""
    import shlex

    from stallscope.harness.probe.export import write_probe
    from stallscope.reports.redaction.text import strip_control_codes

    path = shlex.quote(str(write_probe(directory)))
    print("Wrote the probe. Start the server with:")
    print(strip_control_codes(f"  PYTHONPATH={path}${{PYTHONPATH:+:$PYTHONPATH}} COMMAND"))
