"""Builders of synthetic reports and run directories."""

from pathlib import Path

from stallscope.reports.schema.evidence import (
    Evidence,
    Point,
    Pool,
    RankProgress,
    StackSample,
    ThreadStack,
    Tile,
    TileMap,
)
from stallscope.reports.schema.report import CaseReport, Environment, Location, Report
from stallscope.reports.schema.requests import RequestSpan
from stallscope.reports.schema.server import ServerEnvironment
from stallscope.reports.schema.shrinking import Factor, Minimal, Trial
from stallscope.reports.store.run_directory import RunDirectory

SAVED_RUN = Path(__file__).parents[1] / "reports" / "saved-run-1"
HOSTILE = (
    "<script>alert(1)</script><img src=x onerror=alert(1)> \"' ]]> &amp; | **b** _i_ `c` ``` "
    "[l](x) ![i](x) ~~s~~ @you #12 www.a.example https://github.com/a \\ {{ 7 }}\n# h\n1. n\n```"
)


def make_case(tokens=4096, mode="single", scenario="s", step=1.0, **fields):
    defaults = {
        "id": f"{scenario}-m-{mode}-{tokens}",
        "model": "m",
        "rerun": f"stallscope run {scenario} --tokens {tokens} --modes {mode}",
        "verdict": "pass",
        "summary": "It finished.",
        "seconds": step + 1,
        "phase_seconds": {"step": step, "compile": 1},
        "device": "H200",
    }
    return CaseReport(scenario=scenario, mode=mode, tokens=tokens, **defaults | fields)


def make_hang(tokens=4097, kernel="attend", **fields):
    defaults = {
        "verdict": "hang",
        "cause": "kernel_spin",
        "summary": f"The kernel {kernel} never finishes.",
        "location": Location(summary=f"query row {tokens}", kernel=kernel),
    }
    return make_case(tokens, **defaults | fields)


def make_minimal(tokens, text="the block size"):
    trials = [
        Trial(tokens=tokens - 1, verdict="pass", same_failure=False, seconds=1),
        Trial(tokens=tokens, verdict="hang", same_failure=True, seconds=1),
    ]
    return Minimal(
        outcome="exact",
        summary=f"It fails from {tokens}.",
        tokens=tokens,
        passes_at=tokens - 1,
        sits_on=[text],
        factors=[Factor(change=text, avoids_failure=True)],
        trials=trials,
    )


def make_evidence(text="wait", **fields):
    """Ten seconds, of which the last four are a stall."""
    series = [
        Point(seconds=n / 4, progress=min(n, 24) * 100, cpu_percent=100, gpu_percent=98)
        for n in range(41)
    ]
    threads = [ThreadStack(name=text, frames=[f"{text} (a.py:1)", "main (a.py:9)"])]
    tiles = TileMap(
        kernel=text,
        layer=5,
        programs=8,
        done=5,
        open=1,
        open_tiles=[Tile(program=5, sequence=0, head=0, queries=(4096, 4096))],
        programs_per_cell=1,
        cells="#####!..",
    )
    defaults = {
        "series": series,
        "last_progress_at": 6,
        "tiles": tiles,
        "stacks": [StackSample(pid=pid, tool="py-spy", threads=threads) for pid in (1, 2)],
        "facts": {text: text},
        "missing": {text: text},
        "traceback": text,
        "log_tail": text,
    }
    return Evidence(**defaults | fields)


def make_server(**fields):
    defaults = {
        "name": "vLLM",
        "served_model": "org/m",
        "command": "vllm serve org/m --max-num-batched-tokens 8192 --enforce-eager",
        "versions": {"vllm": "0.20.0", "python": "3.12.3", "nvidia-cudnn-cu12": "9.10.2.21"},
        "model": {"model_type": "gemma4", "text_config": {"num_hidden_layers": 60}},
        "settings": {"block_size": 16, "num_gpu_blocks": 2049},
    }
    return ServerEnvironment(**defaults | fields)


def make_server_evidence(text="wait", start=0):
    """Request 3 is never admitted. The front end's idle stacks are collected first."""
    series = [
        Point(
            seconds=start + n / 4,
            progress=min(n, 24) * 100,
            running=2 * (n < 24),
            waiting=int(n > 12),
            kv_percent=n * 3 * (n < 24),
        )
        for n in range(41)
    ]
    finished = {"state": "finished", "output_tokens": 8, "admitted_seconds": start + 1}
    requests = [
        RequestSpan(
            index=0,
            prompt_tokens=1024,
            start_seconds=start,
            first_token_seconds=start + 2,
            end_seconds=start + 6,
            **finished,
        ),
        RequestSpan(
            index=1,
            prompt_tokens=512,
            state="cancelled",
            start_seconds=start + 1,
            end_seconds=start + 3,
        ),
        RequestSpan(
            index=3,
            prompt_tokens=40960,
            state="waiting",
            start_seconds=start + 3,
            stuck=True,
            prefix_request=0,
            prefix_tokens=512,
        ),
    ]

    def make_sample(pid, role, *frames):
        threads = [ThreadStack(name=text, frames=[frame]) for frame in frames]
        return StackSample(pid=pid, tool="py-spy", role=role, threads=threads)

    return Evidence(
        series=series,
        last_progress_at=start + 6,
        requests=requests,
        pools=[Pool(name="sliding", capacity=2049, free=2048, asked=2560)],
        ranks=[
            RankProgress(rank=0, pid=2, last_step=41, last_layer=7, pending=text),
            RankProgress(rank=1, pid=3, last_step=40, last_layer=59, behind=True),
        ],
        stacks=[
            make_sample(1, "frontend", "select (selectors.py:4)", "_worker (thread.py:9)"),
            make_sample(2, "engine", "schedule (scheduler.py:7)", "poll (zmq/poll.py:3)"),
        ],
    )


def make_report(*cases, versions=None, variables=None, device="cuda", server=None, **fields):
    environment = Environment(
        target="server" if server else "engine",
        server=server,
        device=device,
        device_name="H200",
        platform="Linux",
        cpu_cores=2,
        versions=versions or {"torch": "2.11"},
        variables=variables or {},
    )
    defaults = {"command": "stallscope run s", "planned": len(cases), "state": "finished"}
    return Report(environment=environment, cases=list(cases), **defaults | fields)


def make_report_with_text(text):
    """With `text` wherever a user's text can stand."""
    failed = make_hang(
        id=text,
        scenario=text,
        model=text,
        mode=text,
        summary=text,
        rerun=text,
        why=[text, text],
        not_slow=[text],
        next_steps=[text],
        location=Location(summary=text),
        minimal=make_minimal(4097, text),
        evidence=make_evidence(text),
    )
    command = make_case(None, None, id=f"{text} 2", verdict="crash", summary=text)
    skipped = make_case(1, verdict="skipped", summary=text)
    stalled = make_hang(9, cause="admission_stall", evidence=make_server_evidence(text))
    server = make_server(
        command=text, served_model=text, model={"model_type": text}, settings={text: text}
    )
    fields = {"command": text, "notes": [text], "variables": {text: text}, "server": server}
    return make_report(failed, command, skipped, stalled, **fields)


def save_run(path, *cases, **fields):
    directory = RunDirectory.create(path)
    directory.save_report(make_report(*cases, **fields))
    return directory.path
