"""Simulates a week of `stallscope monitor` with 1,000 incidents, and prints its resource use.

    python benchmarks/monitor_week.py [INCIDENT_COUNT] [MAX_DISK_MB]

Samples are synthetic, and pass through the real detector, timeline and incident store. Every
100th interval between incidents is sampled at the real rate, and the others once in 10 s. Reading
a server costs more than this shows: the `monitor_soak` stage in real_servers measures that.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path
from threading import Event

from stallscope.harness.monitoring.incidents import IncidentStore, open_incident_store
from stallscope.harness.monitoring.options import MonitorOptions
from stallscope.harness.monitoring.session import MonitorSession
from stallscope.harness.process.tree import ProcessSample
from stallscope.harness.targets.base import TargetConfig
from stallscope.harness.targets.server.detector import ServerDetector
from stallscope.harness.targets.server.sampler import PASSIVE_INTERVAL_SECONDS
from stallscope.harness.targets.server.samples import (
    RULES_VERSION,
    ServerDetectorConfig,
    ServerMetrics,
    ServerSample,
)
from stallscope.harness.watchdog.collectors.base import CollectionContext, EvidenceCollector
from stallscope.harness.watchdog.monitor import monitor_session
from stallscope.harness.watchdog.session import Session
from stallscope.reports.schema.evidence import StackSample, ThreadStack
from stallscope.reports.schema.requests import RequestSpan

WEEK_SECONDS = 7 * 86400
HEALTHY_SECONDS = WEEK_SECONDS / 1000
REQUEST_COUNT = 4096


class SimulatedSession(Session[ServerSample]):
    """A busy server that then stops admitting requests, or is stopped by a signal."""

    max_samples = MonitorSession.max_samples

    def __init__(self, store: IncidentStore, interval_seconds: float, is_stopped: bool) -> None:
        self.directory = store.open_directory.path
        self.detector = ServerDetector(
            ServerDetectorConfig(
                rules_version=RULES_VERSION, is_passive=True, signal="gauge", suspicion_seconds=45
            )
        )
        self.collectors = [EvidenceCollector("simulated", "read_only", collect_evidence)]
        self._interval_seconds, self._is_stopped = interval_seconds, is_stopped
        self._seconds, self._count = 0.0, 0

    def read_sample(self, timeout_seconds: float) -> ServerSample:
        is_healthy = self._seconds < HEALTHY_SECONDS
        self._seconds += self._interval_seconds if is_healthy else PASSIVE_INTERVAL_SECONDS
        self._count += 1
        stopped_pids = [1] * (self._is_stopped and not is_healthy)
        return ServerSample(
            seconds=self._seconds,
            runnable=self._seconds,
            process=ProcessSample(
                cpu_seconds=self._seconds, resident_bytes=2**30, processes=1, stopped=stopped_pids
            ),
            metrics=ServerMetrics(
                running_count=4 * is_healthy,
                waiting_count=1,
                kv_usage=is_healthy * (0.5 + self._count % 2 / 10),
                admission_attempts=self._count,
            ),
            scrape_count=self._count,
            health_response_count=self._count,
        )


def collect_evidence(context: CollectionContext) -> None:
    """As much as a probed vLLM with two ranks gives."""
    frames = [f"function_{depth} (vllm/engine/module_{depth}.py:{depth})" for depth in range(20)]
    threads = [ThreadStack(name=f"thread {index}", frames=frames) for index in range(4)]
    context.evidence.stacks = [
        StackSample(pid=pid, tool="py-spy", threads=threads).model_copy(deep=True)
        for pid in [1, 2, 3, 4] * 3
    ]
    context.evidence.requests = [
        RequestSpan(index=index, prompt_tokens=1000 + index, state="finished", start_seconds=index)
        for index in range(REQUEST_COUNT)
    ]


def main(incident_count: int = 1000, max_disk_mb: int = 64) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        path, peak_bytes = Path(temporary_directory), 0
        target = TargetConfig(url="http://127.0.0.1:8000")
        options = MonitorOptions(target, max_disk_mb=max_disk_mb, output_directory=path)
        with open_incident_store(options) as store:
            for index in range(incident_count):
                interval_seconds = 10 if index % 100 else PASSIVE_INTERVAL_SECONDS
                session = SimulatedSession(store, interval_seconds, is_stopped=index % 50 == 7)
                for result in monitor_session(session, Event()):
                    store.save_result(result)
                store.close_incident()
                peak_bytes = max(peak_bytes, sum(file.stat().st_size for file in path.rglob("*")))
        cases = store.directory.read_report().cases
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 10**6
    cpu_seconds = time.process_time()
    print(f"{incident_count} incidents, {len(cases)} kept: {cases[0].id} to {cases[-1].id}")
    print(f"causes: {', '.join(sorted({case.label for case in cases}))}")
    print(f"disk: {peak_bytes / 10**6:.0f} of {max_disk_mb} MB; memory: {peak_mb:.0f} MB")
    print(
        f"CPU: {cpu_seconds:.0f} s, {cpu_seconds / incident_count / HEALTHY_SECONDS:.3%} of a core"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
