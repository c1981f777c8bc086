"""`stallscope.harness.fuzz`."""

import shlex
import time
from dataclasses import replace
from pathlib import Path
from threading import Event

from stallscope.harness.fuzzer.campaign import Campaign, CampaignConfig
from stallscope.harness.fuzzer.configurations import build_base_settings, list_configurations
from stallscope.harness.runner.cancellation import cancel_after
from stallscope.harness.runner.listener import RunListener
from stallscope.harness.runner.options import Overrides, RunOptions, parse_timeout
from stallscope.harness.runner.saved_runs import Run
from stallscope.harness.targets.base import TargetConfig
from stallscope.harness.targets.factory import open_target
from stallscope.harness.trace_generator.generator import TraceGenerator
from stallscope.reports.schema.report import CaseIdentity
from stallscope.reports.store.lock import lock_run
from stallscope.reports.store.run_directory import RunDirectory
from stallscope.reports.store.writer import ReportWriter
from stallscope.scenarios.errors import InputError

DEFAULT_BUDGET_SECONDS = 120.0
_MIN_TRACE_SECONDS = 10.0
_MAX_TRACE_BUDGET_FRACTION = 1 / 16


def fuzz(
    *,
    url: str | None = None,
    pid: int | None = None,
    serve: str | None = None,
    api: str | None = None,
    served_model: str | None = None,
    device: str = "auto",
    backend: str | None = None,
    fault: str | None = None,
    seed: int = 0,
    budget: str | float = DEFAULT_BUDGET_SECONDS,
    max_findings: int | None = None,
    stall_after: str | float | None = None,
    out: str | Path | None = None,
    listener: RunListener | None = None,
    cancellation: Event | None = None,
) -> Run:
    """`stallscope fuzz`, with its options as keywords. Raises `InputError` for an invalid one.

    Setting `cancellation` ends the search and keeps its findings. The end of `budget` sets it too.
    """
    budget_seconds = parse_timeout("--budget", budget) or DEFAULT_BUDGET_SECONDS
    if max_findings is not None and max_findings < 1:
        raise InputError(f"--max-findings: {max_findings} is less than 1")
    options = RunOptions(
        overrides=Overrides(backend=backend, fault=fault),
        target=TargetConfig(device, url, pid, serve, api, served_model),
        stall_after=parse_timeout("--stall-after", stall_after),
        out=None if out is None else Path(out),
    )
    settings = build_base_settings(seed, fault, backend)
    RunDirectory.require_unused(options.out)
    listener, cancellation = listener or RunListener(), cancellation or Event()
    if url is not None:
        listener.on_note(
            f"fuzz will load the server for {budget_seconds:g} s with concurrent, maximum-length "
            "and cancelled requests. That can delay its other clients, hang it or crash it."
        )
    _, _, *arguments = shlex.split(options.command)
    arguments += ["--seed", str(seed), "--budget", f"{budget_seconds:g}"]
    command = shlex.join(["stallscope", "fuzz", *arguments])
    max_trace_seconds = max(_MIN_TRACE_SECONDS, budget_seconds * _MAX_TRACE_BUDGET_FRACTION)

    with open_target(options.target, [settings], cancellation) as target:
        generators = [
            TraceGenerator(target, configuration, f"{seed}/{index}", max_trace_seconds)
            for index, configuration in enumerate(list_configurations(target, settings))
        ]
        writer = ReportWriter.create(options.out, command, target.environment, origin="fuzz")
        config = CampaignConfig(
            seed=seed,
            deadline=time.monotonic() + budget_seconds,
            cancellation=cancellation,
            stall_after_seconds=options.stall_after,
            max_findings=max_findings,
            format_rerun=lambda path: replace(options, scenarios=[str(path)]).command,
        )
        campaign = Campaign(target, generators, writer, listener, config)
        with lock_run(writer.directory), cancel_after(budget_seconds, cancellation):
            listener.on_run_start(writer.report, writer.directory.path)
            is_interrupted = True
            try:
                campaign.run_traces()
                is_interrupted = cancellation.is_set() and time.monotonic() < config.deadline
            finally:
                identity = CaseIdentity(id=f"fuzz-{seed}", scenario="fuzz", rerun=command)
                summary = writer.save_result(identity, campaign.build_summary(is_interrupted))
                writer.close(is_interrupted)
                listener.on_note(summary.summary)
    return Run(writer.report, writer.directory.path)
