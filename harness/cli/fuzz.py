"""stallscope fuzz"""

from typing import Annotated

from stallscope.harness.cli.options import (
    Api,
    Device,
    Out,
    Pid,
    Serve,
    ServedModel,
    StallAfter,
    Url,
    make_option,
)


def fuzz(
    url: Url = None,
    pid: Pid = None,
    serve: Serve = None,
    api: Api = None,
    served_model: ServedModel = None,
    seed: Annotated[int, make_option("N", "Selects the traces; 0 by default.")] = 0,
    budget: Annotated[str, make_option("SECONDS", "Shrinking included; 120 by default.")] = "120",
    max_findings: Annotated[int | None, make_option("N", "Stop after N distinct failures.")] = None,
    stall_after: StallAfter = None,
    device: Device = "auto",
    backend: Annotated[
        str | None, make_option("NAME", "sdpa, flex, flash-attn, module:function.")
    ] = None,
    fault: Annotated[str | None, make_option("NAME", "Plant a fault in the engine.")] = None,
    out: Out = None,
) -> None:
    """Search for request traces that hang, crash or give wrong output, and shrink them."""
    from stallscope.harness.cli.terminal import display_run
    from stallscope.harness.fuzzer.api import fuzz

    with display_run() as terminal:
        fuzz(
            url=url,
            pid=pid,
            serve=serve,
            api=api,
            served_model=served_model,
            device=device,
            backend=backend,
            fault=fault,
            seed=seed,
            budget=budget,
            max_findings=max_findings,
            stall_after=stall_after,
            out=out,
            listener=terminal,
        )
