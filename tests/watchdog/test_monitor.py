"""The monitor loop and the timeout rule, with a minimal detector and a real process."""

import subprocess
import sys
from threading import Event

import psutil
import pytest

from stallscope.harness.errors import RunCancelledError
from stallscope.harness.process.tree import ProcessTree
from stallscope.harness.process.workers import find_rank_processes, sort_workers_first
from stallscope.harness.watchdog import classifier
from stallscope.harness.watchdog.collectors.base import EvidenceCollector, ProcessAccess
from stallscope.harness.watchdog.detector import DetectorState, HangDetector
from stallscope.harness.watchdog.monitor import monitor_session
from stallscope.harness.watchdog.samples import DetectorConfig, Sample, TimeoutPolicy
from stallscope.harness.watchdog.session import Session
from stallscope.reports.schema.report import Diagnosis

LAST_PROGRESS = 2


class CountingDetector(HangDetector):
    """Each step is predicted to take 1 s, and is suspected after 5 s."""

    config_type, sample_type, state_type = DetectorConfig, Sample, DetectorState

    def has_progressed(self, before, after):
        return after.progress > before.progress

    def update_state(self, window, sample, progressed):
        pass

    def diagnose(self, window):
        if window.last.progress == LAST_PROGRESS:
            return Diagnosis(verdict="pass", summary="Done.")
        return self.check_timeout(
            window, 5, 1, lambda: classifier.make_hang(window, "unknown", "Stuck.", [], [])
        )


class SimulatedSession(Session):
    def __init__(self, directory, finishes_at=None, **timeouts):
        self.directory, self._finishes_at, self._now = directory, finishes_at, -1
        self.detector = CountingDetector(
            DetectorConfig(target="test", timeouts=TimeoutPolicy(**timeouts))
        )

    def read_sample(self, timeout_seconds):
        self._now += 1
        progress = LAST_PROGRESS if self._now == self._finishes_at else 0
        return Sample(seconds=self._now, runnable=self._now, progress=progress)


def get_outcomes(session):
    return [(result.verdict, result.seconds) for result in monitor_session(session, Event())]


@pytest.fixture
def start_process():
    processes = []

    def start(title=sys.executable):
        arguments = [title, "-c", "import sys; print(flush=True); sys.stdin.read()"]
        processes.append(
            subprocess.Popen(
                arguments, executable=sys.executable, stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
        )
        processes[-1].stdout.readline()
        return psutil.Process(processes[-1].pid)

    yield start
    for process in processes:
        process.communicate()


def test_slow_work_is_suspected_once_and_then_passes_with_its_slowdown(tmp_path):
    suspicion, result = monitor_session(SimulatedSession(tmp_path, finishes_at=200), Event())
    assert (suspicion.provisional, suspicion.seconds, result.verdict) == (True, 5, "pass")
    assert (result.slowdown.seconds, result.slowdown.predicted_seconds) == (200, 1)
    assert "It was slow" in result.summary


@pytest.mark.parametrize(
    ("timeouts", "expected"),
    [
        ({}, [("inconclusive", 5), ("hang", 300)]),
        ({"stall_after_seconds": 20}, [("inconclusive", 5), ("hang", 20)]),
        ({"stall_after_seconds": 2}, [("hang", 2)]),
        ({"is_short": True}, [("hang", 5)]),
    ],
)
def test_a_missed_prediction_is_a_hang_only_at_the_timeout(tmp_path, timeouts, expected):
    assert get_outcomes(SimulatedSession(tmp_path, **timeouts)) == expected


def test_the_timeout_grows_with_the_prediction_and_is_stated(tmp_path):
    assert TimeoutPolicy().get_timeout(suspicion_seconds=400, predicted_seconds=100) == 2000
    *_, hang = monitor_session(SimulatedSession(tmp_path), Event())
    assert hang.by_timeout
    assert "timeout of 300 s" in hang.not_slow[0]


def test_cancellation_ends_the_session(tmp_path):
    cancellation = Event()
    results = monitor_session(SimulatedSession(tmp_path), cancellation)
    next(results)
    cancellation.set()
    with pytest.raises(RunCancelledError):
        next(results)


@pytest.mark.parametrize("is_owned", [True, False])
def test_only_an_owned_process_is_ended_and_only_after_its_evidence_was_yielded(
    tmp_path, start_process, is_owned
):
    session, events = SimulatedSession(tmp_path, stall_after_seconds=2), []
    session.access = ProcessAccess(ProcessTree(start_process()), is_owned)
    session.collectors = [
        EvidenceCollector("broken", "read_only", lambda context: 1 / 0),
        EvidenceCollector("last", "terminates", lambda context: events.append("terminated")),
    ]
    for result in monitor_session(session, Event()):
        events.append("yielded")
        assert result.evidence.waits
    assert events[0] == "yielded"
    assert ("terminated" in events) == is_owned
    assert "ZeroDivisionError" in result.evidence.missing["broken"]


def test_server_workers_are_found_by_title_and_lead_the_evidence(start_process):
    titles = [sys.executable, "VLLM::Worker_TP1", "VLLM::EngineCore", "VLLM::Worker_TP0"]
    frontend, second, core, first = members = [start_process(title) for title in titles]
    assert find_rank_processes(members) == {0: [first.pid], 1: [second.pid]}
    assert sort_workers_first(members) == [second.pid, first.pid, core.pid, frontend.pid]
