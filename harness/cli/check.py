"""stallscope check"""

from typing import Annotated

import typer


def check(
    model: Annotated[
        str | None,
        typer.Option(help="A preset, a config or GGUF file, a directory or a hub id."),
    ] = None,
    url: Annotated[
        str | None, typer.Option(help="Read the model and settings from this running server.")
    ] = None,
    pid: Annotated[
        int | None, typer.Option(min=1, help="Read them from this server process.")
    ] = None,
    engine: Annotated[
        str | None,
        typer.Option(
            help="vllm, sglang or generic, with an optional version: vllm==0.19.1.",
            show_default="the current vLLM",
        ),
    ] = None,
    gpu: Annotated[
        str | None,
        typer.Option(help="A GPU such as h100, or sm_86.", show_default="every architecture"),
    ] = None,
    block_size: Annotated[
        str | None, typer.Option(help="Tokens in a KV block.", show_default="16")
    ] = None,
    pool_blocks: Annotated[
        str | None, typer.Option(help="Blocks in a KV pool.", show_default="sized from the memory")
    ] = None,
    chunk_size: Annotated[
        str | None, typer.Option(help="The most tokens in one step.", show_default="the engine's")
    ] = None,
    max_length: Annotated[
        str | None, typer.Option(help="The longest request.", show_default="the model's")
    ] = None,
    tensor_parallel: Annotated[
        int | None, typer.Option(help="Ranks that share the heads.", show_default="1")
    ] = None,
    kv_memory_gib: Annotated[
        str | None,
        typer.Option(help="Memory for KV on each rank: 40 or 40GB.", show_default="the GPU's"),
    ] = None,
    kv_dtype: Annotated[
        str | None,
        typer.Option(
            "--kv-dtype", "--kv-cache-dtype", help="bf16, fp16 or fp8.", show_default="bf16"
        ),
    ] = None,
    async_scheduling: Annotated[
        bool | None, typer.Option(help="Whether vLLM keeps two steps in flight.", show_default="on")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Predict known failures from a model's geometry. Needs no GPU."""
    from stallscope.harness.check import check_model, render

    server = None
    if url is not None or pid is not None:
        from stallscope.harness.targets.server.settings_reader import read_server_settings

        server = read_server_settings(url, pid)
    report = check_model(
        model,
        engine=engine,
        gpu=gpu,
        block_size=block_size,
        pool_blocks=pool_blocks,
        chunk_size=chunk_size,
        max_length=max_length,
        tensor_parallel=tensor_parallel,
        kv_memory_gib=kv_memory_gib,
        kv_dtype=kv_dtype,
        async_scheduling=async_scheduling,
        server=server,
    )
    typer.echo(render.format_json(report) if json else render.format_text(report))
    if report.findings:
        raise typer.Exit(1)
