"""Options that several commands take."""

from pathlib import Path
from typing import Annotated, Any

import typer


def make_option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


Device = Annotated[str, make_option("auto|cpu|cuda[:N]", "Where the built-in engine runs.")]
Out = Annotated[
    Path | None, make_option("DIR", "The run directory; by default a new one under runs/.")
]
RunDirectoryArgument = Annotated[Path, typer.Argument(metavar="DIR", help="A run directory.")]
Url = Annotated[str | None, make_option("URL", "Run against this OpenAI-compatible server.")]
Pid = Annotated[int | None, make_option("PID", "The server's process; it is never killed.")]
Serve = Annotated[str | None, make_option("COMMAND", "Start the server, and stop it after.")]
Api = Annotated[
    str | None, make_option("completions|chat|embeddings", "By default from the URL's path.")
]
ServedModel = Annotated[str | None, make_option("NAME", "Which of the server's models to use.")]
StallAfter = Annotated[
    str | None,
    make_option(
        "SECONDS",
        "The timeout of a stall without evidence of a hang; by default 300, "
        "or 20 times the prediction if that is longer.",
    ),
]
