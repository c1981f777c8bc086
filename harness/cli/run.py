"""stallscope run"""

from pathlib import Path
from typing import Annotated

import typer

from stallscope.harness.cli.options import (
    Api,
    Out,
    Pid,
    Serve,
    ServedModel,
    StallAfter,
    Url,
    make_option,
)


def run(
    scenarios: Annotated[
        list[str] | None,
        typer.Argument(help="Built-in names or YAML files; none means the default suite."),
    ] = None,
    model: Annotated[
        str | None, make_option("MODEL", "A preset, config.json, directory or hub id.")
    ] = None,
    tokens: Annotated[
        list[str] | None, make_option("4K+1,64K+1", "Lengths; K is 1024. May be repeated.")
    ] = None,
    modes: Annotated[
        list[str] | None,
        make_option("LIST", "Of single, chunked, incremental, decode. May be repeated."),
    ] = None,
    layers: Annotated[str | None, make_option("period|all|N", "Which layers to run.")] = None,
    tensor_parallel: Annotated[
        int | None, make_option("N", "Run one of N slices of heads.")
    ] = None,
    backend: Annotated[
        str | None, make_option("NAME", "sdpa, flex, flash-attn, module:function.")
    ] = None,
    fault: Annotated[str | None, make_option("NAME", "Inject a fault; none turns it off.")] = None,
    concurrency: Annotated[
        int | None, make_option("N", "Send N copies of each case at once.")
    ] = None,
    case_budget: Annotated[
        str | None, make_option("SECONDS", "The time limit of each case.")
    ] = None,
    budget: Annotated[
        str | None, make_option("SECONDS", "The time limit of the whole run.")
    ] = None,
    stall_after: StallAfter = None,
    device: Annotated[
        str,
        make_option("auto|cpu|cuda[:N]", "auto and cuda use every GPU; cuda:0,cuda:2 names some."),
    ] = "auto",
    url: Url = None,
    pid: Pid = None,
    serve: Serve = None,
    api: Api = None,
    served_model: ServedModel = None,
    shrink: Annotated[bool, typer.Option("--shrink", help="Then shrink each failure.")] = False,
    shard: Annotated[
        str | None, make_option("I/N", "Run the Ith of N shards of equal cost, from 1.")
    ] = None,
    resume: Annotated[
        Path | None, make_option("DIR", "Run the remaining cases of this run.")
    ] = None,
    ray: Annotated[
        str | None, make_option("HOST:PORT", "Run the cases on this Ray cluster.")
    ] = None,
    out: Out = None,
) -> None:
    """Run scenarios under the watchdog, and write a report."""
    from stallscope.harness.api import run as run_scenarios
    from stallscope.harness.cli.terminal import display_run

    with display_run() as terminal:
        run_scenarios(
            *scenarios or (),
            model=model,
            tokens=", ".join(tokens) if tokens else None,
            modes=",".join(modes) if modes else None,
            layers=layers,
            tensor_parallel=tensor_parallel,
            backend=backend,
            fault=fault,
            concurrency=concurrency,
            case_budget=case_budget,
            budget=budget,
            stall_after=stall_after,
            device=device,
            url=url,
            pid=pid,
            serve=serve,
            api=api,
            served_model=served_model,
            shrink=shrink,
            shard=shard,
            resume=resume,
            ray=ray,
            out=out,
            listener=terminal,
        )
