"""Feeds sample histories to the detector, and compares its diagnoses."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallscope.harness.process.tree import ProcessSample
from stallscope.harness.targets.engine.detector import EngineDetector
from stallscope.harness.targets.engine.samples import (
    CaseOutcome,
    EngineDetectorConfig,
    EngineSample,
    EngineStatus,
    ExternalLaunch,
    RequestStatus,
    WorkerExit,
)
from stallscope.harness.targets.replay import replay_timeline
from stallscope.harness.watchdog import timeline
from stallscope.harness.watchdog.samplers.tile_sample import TileSample
from stallscope.harness.watchdog.samples import GpuSample
from stallscope.reports.store.case_directory import CaseDirectory
from stallscope.scenarios.errors import InputError

TICK = 0.05
SPINNING = GpuSample(utilisation=100, memory_traffic_percent=0, tensor_percent=0)
WORKING = GpuSample(utilisation=100, memory_traffic_percent=20, tensor_percent=40)


def make_sample(tick, cpu=1.0, runnable_share=1.0, tiles=None, gpu=None, memory=1, **status):
    process = cpu is not None and ProcessSample(
        cpu_seconds=cpu * tick * TICK, resident_bytes=memory, processes=1
    )
    return EngineSample(
        seconds=tick * TICK,
        runnable=tick * TICK * runnable_share,
        process=process or None,
        gpu=gpu,
        tiles=tiles,
        status=EngineStatus(**{"phase": "step"} | status),
    )


def make_tiles(done=5, digest=0):
    return TileSample(launch=1, kernel="k", layer=5, programs=9, done=done, open=1, digest=digest)


def create_detector(**config):
    return EngineDetector(EngineDetectorConfig(**{"on_gpu": True, "budget_seconds": 3600} | config))


def diagnose_history(history, seconds=30, **config):
    """The final label and its time in seconds, or None."""
    detector = create_detector(**config)
    for tick in range(1, int(seconds / TICK)):
        if (diagnosis := detector.process_sample(history(tick))) and not diagnosis.provisional:
            return diagnosis.label, round(tick * TICK)
    return None


def make_request(overtake_count=0, is_admitted=False):
    return RequestStatus(
        index=3, is_admitted=is_admitted, computed=0, max_computed=0, overtake_count=overtake_count
    )


def make_launch(returned):
    return ExternalLaunch(
        kernel="k", layer=0, queries=(0, 9), suspicion_seconds=2, returned=returned
    )


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        (lambda t: make_sample(t, steps=t, waiting=1), ("hang (admission_stall)", 1)),
        (lambda t: make_sample(t, steps=t, running=1), ("hang (zero_token_step)", 1)),
        (
            lambda t: make_sample(t, commits=t, preemptions_without_progress=t // 20),
            ("hang (livelock)", 3),
        ),
        (lambda t: make_sample(t, tiles=make_tiles(), executing=True), ("hang (kernel_spin)", 1)),
        (lambda t: make_sample(t, tiles=make_tiles(), phase="compile"), ("hang (kernel_spin)", 1)),
        (lambda t: make_sample(t, gpu=SPINNING, executing=True), ("hang (kernel_spin)", 10)),
        (
            lambda t: make_sample(t, steps=t, lost_request=make_request()),
            ("hang (zero_token_step)", 1),
        ),
        (
            lambda t: make_sample(t, steps=t, waiting=1, leaked_blocks={"full": 2}),
            ("hang (kv_leak)", 1),
        ),
        (
            lambda t: make_sample(t, commits=t, starved_request=make_request(t // 20)),
            ("hang (starvation)", 8),
        ),
        (
            lambda t: make_sample(t, commits=t, starved_request=make_request(t // 20, True)),
            ("hang (zero_token_step)", 8),
        ),
        (lambda t: make_sample(t, cpu=0), ("hang (host_deadlock)", 1)),
        (lambda t: make_sample(t, cpu=1), ("hang (host_spin)", 1)),
        (lambda t: make_sample(t, cpu=None), ("hang (unknown)", 1)),
        (lambda t: make_sample(t, cpu=0.1, runnable_share=0.1), ("hang (host_spin)", 7)),
        (
            lambda t: make_sample(t, launch=make_launch(True), gpu=SPINNING),
            ("hang (kernel_spin)", 2),
        ),
        (
            lambda t: make_sample(t, launch=make_launch(False), gpu=SPINNING),
            ("hang (kernel_spin)", 2),
        ),
    ],
)
def test_each_stall_gets_its_cause(history, expected):
    assert diagnose_history(history) == expected


@pytest.mark.parametrize(
    "history",
    [
        lambda t: make_sample(t, tiles=make_tiles(digest=t // 10), executing=True),
        lambda t: make_sample(t, commits=t, preemptions_without_progress=1),
        lambda t: make_sample(t, commits=t, waiting=500, starved_request=make_request(7)),
        lambda t: make_sample(t, phase="compile"),
        lambda t: make_sample(t, phase="compile", cpu=0),
        lambda t: make_sample(t, tiles=make_tiles(), runnable_share=0.01),
        lambda t: make_sample(t, launch=make_launch(False), gpu=WORKING),
        lambda t: make_sample(t, launch=make_launch(False), gpu=SPINNING, memory=t // 10),
        lambda t: make_sample(t, launch=make_launch(False), gpu=None),
    ],
)
def test_slow_work_is_not_a_hang(history):
    assert diagnose_history(history) is None


@pytest.mark.parametrize(("counts", "shared"), [([1, None, 0], False), ([2, 1, 1], True)])
def test_second_process_on_the_gpu_is_recorded(counts, shared):
    detector = create_detector()
    for tick, count in enumerate(counts):
        detector.process_sample(make_sample(tick, gpu=GpuSample(processes=count)))
    assert detector.state.has_shared_gpu == shared


@pytest.mark.parametrize(("may_wake", "seconds"), [(False, 2), (True, 300)])
def test_call_that_may_wake_gets_the_long_timeout(may_wake, seconds):
    def history(tick):
        asleep = make_sample(tick, cpu=0, launch=make_launch(False))
        return asleep.model_copy(update={"may_wake": may_wake and tick % 2 == 0})

    assert diagnose_history(history, 310, on_gpu=False) == ("hang (host_deadlock)", seconds)


def test_launch_that_misses_its_prediction_is_suspected_and_then_passes_with_its_slowdown():
    detector = create_detector(on_gpu=False)
    history = (make_sample(tick, launch=make_launch(False)) for tick in range(1, 1200))
    (suspicion,) = filter(None, map(detector.process_sample, history))
    assert (suspicion.verdict, suspicion.provisional) == ("inconclusive", True)
    last = make_sample(1200, commits=1).model_copy(update={"outcome": CaseOutcome(kind="finished")})
    diagnosis = detector.process_sample(last)
    assert (diagnosis.verdict, round(diagnosis.slowdown.seconds)) == ("pass", 60)


def test_keys_of_earlier_timelines_are_read():
    saved = """{"seconds": 1, "runnable": 1, "death": {"returncode": 1},
        "status": {"fruitless_rollbacks": 2,
            "launch": {"kernel": "k", "layer": 0, "queries": [0, 1], "allowed_seconds": 4}},
        "outcome": {"kind": "finished", "wrong": [
            {"stream": 2, "layer": 0, "row": 7, "error": 1, "tolerance": 0.5, "against": "x"}]}}"""
    sample = EngineSample.from_saved(saved)
    assert (sample.status.preemptions_without_progress, sample.worker_exit.returncode) == (2, 1)
    assert sample.status.launch.suspicion_seconds == 4
    summary = create_detector().process_sample(sample).summary
    assert "row 7 of neighbour 2, which differs from x" in summary


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 12), min_size=1, max_size=30), st.sampled_from([None, 0, 0.3, 8]))
def test_steady_progress_is_never_a_hang(gaps, cpu):
    done = [count for count, gap in enumerate(gaps) for _ in range(gap)]
    detector = create_detector()
    assert not any(
        detector.process_sample(make_sample(t, cpu, tiles=make_tiles(count)))
        for t, count in enumerate(done)
    )


def test_exhausted_budget_is_not_a_hang_and_does_not_hide_one():
    assert diagnose_history(lambda t: make_sample(t, commits=t), budget_seconds=2) == (
        "over_budget",
        2,
    )
    stalling_history = lambda t: make_sample(t, commits=min(t, 38), cpu=0)  # noqa: E731
    assert diagnose_history(stalling_history, budget_seconds=2) == ("hang (host_deadlock)", 3)


def test_endless_compile_is_undecided_while_it_is_busy():
    budgets = {"phase_timeout_seconds": {"compile": 5}}
    assert diagnose_history(lambda t: make_sample(t, phase="compile"), **budgets) == (
        "inconclusive",
        5,
    )
    idle = diagnose_history(lambda t: make_sample(t, phase="compile", cpu=0), **budgets)
    assert idle == ("hang (host_deadlock)", 5)


def test_kill_for_memory_is_named():
    last = make_sample(1).model_copy(
        update={"worker_exit": WorkerExit(returncode=-9, out_of_memory=True)}
    )
    assert (
        "SIGKILL, by the system for lack of memory"
        in create_detector().process_sample(last).summary
    )


def test_long_timeline_stays_bounded_and_replays_to_the_same_diagnosis(tmp_path):
    detector = create_detector(phase_timeout_seconds={"compile": 60})
    with timeline.Timeline(tmp_path, detector, 100) as recorded:
        history = (
            make_sample(t, commits=min(t, 777), cpu=0, phase="compile") for t in itertools.count()
        )
        diagnosis = next(filter(None, map(recorded.add_sample, history)))
    path = CaseDirectory(tmp_path).timeline_path
    assert len(path.read_text().splitlines()) <= 102
    assert replay_timeline(path) == diagnosis

    path.write_text(path.read_text()[:-40] + "\n")
    with pytest.raises(InputError, match=r"is damaged: line \d+"):
        replay_timeline(path)
