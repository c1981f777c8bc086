"""stallscope shrink"""

from typing import Annotated

from stallscope.harness.cli.options import (
    Api,
    Device,
    Pid,
    RunDirectoryArgument,
    Serve,
    ServedModel,
    StallAfter,
    Url,
    make_option,
)


def shrink(
    directory: RunDirectoryArgument,
    case: Annotated[list[str] | None, make_option("ID", "Only this case; may be repeated.")] = None,
    budget: Annotated[str, make_option("SECONDS", "For each failure; 300 by default.")] = "300",
    stall_after: StallAfter = None,
    backend: Annotated[
        list[str] | None, make_option("module:function", "Confirms the run's own back end.")
    ] = None,
    device: Device = "auto",
    url: Url = None,
    pid: Pid = None,
    serve: Serve = None,
    api: Api = None,
    served_model: ServedModel = None,
    vary: Annotated[
        list[str] | None,
        make_option(
            "FLAGS",
            "With --serve, rerun the minimal case with these server flags added; may be "
            "repeated. `default` is the adapter's list.",
        ),
    ] = None,
) -> None:
    """Find the shortest length or smallest trace that fails, and the settings that avoid it."""
    from stallscope.harness.cli.terminal import display_run
    from stallscope.harness.shrinker.api import shrink

    with display_run() as terminal:
        shrink(
            directory,
            case=case or (),
            budget=budget,
            stall_after=stall_after,
            backend=backend or (),
            device=device,
            url=url,
            pid=pid,
            serve=serve,
            api=api,
            served_model=served_model,
            vary=vary or (),
            listener=terminal,
        )
