"""Rules that need a GPU, hours or many ranks, on synthetic timelines."""

import pytest

from stallscope.harness.process.tree import ProcessSample
from stallscope.harness.targets.command.detector import CommandDetector
from stallscope.harness.targets.command.samples import (
    CommandDetectorConfig,
    CommandSample,
)
from stallscope.harness.watchdog.detector import EvidenceRequest
from stallscope.harness.watchdog.rank_divergence import find_divergence
from stallscope.harness.watchdog.samples import DiagnosticSnapshot, GpuSample, Rank
from stallscope.reports.schema.report import Diagnosis


def collect_labels(seconds, fields, step=0.25, **config):
    """The diagnoses of a program whose sample at each time has `fields(time)`."""
    detector, labels = (
        CommandDetector(CommandDetectorConfig(**{"snapshot_seconds": 10} | config)),
        [],
    )
    for now in (index * step for index in range(int(seconds / step))):
        idle = ProcessSample(cpu_seconds=0, resident_bytes=1, processes=1)
        sample = CommandSample(**{"seconds": now, "runnable": now, "process": idle} | fields(now))
        if request := detector.process_sample(sample):
            assert isinstance(request, EvidenceRequest)
            diagnosis = detector.process_sample(
                sample.model_copy(update={"snapshot": DiagnosticSnapshot()})
            )
            labels.append(diagnosis.label)
            if diagnosis.verdict != "inconclusive":
                break
    return labels


@pytest.mark.parametrize(
    ("gpu", "labels"),
    [
        (GpuSample(utilisation=0), ["hang (host_deadlock)"]),
        (GpuSample(utilisation=3), []),
        (GpuSample(), []),
        (None, []),
    ],
)
def test_a_proof_on_a_gpu_needs_a_gpu_known_to_be_idle(gpu, labels):
    assert (
        collect_labels(5, lambda now: {"wait_fingerprint": "same", "uses_gpu": True, "gpu": gpu})
        == labels
    )


def test_threads_that_are_asleep_at_every_scan_but_run_between_prove_nothing():
    assert collect_labels(9, lambda now: {"wait_fingerprint": str(now // 0.75)}) == []


def test_a_signal_handler_turns_a_proof_into_one_early_snapshot():
    fields = {"wait_fingerprint": "same", "no_proof_reason": "process 1 handles SIGUSR1"}
    assert collect_labels(9, lambda now: fields) == ["inconclusive"]


def test_a_program_that_moves_while_it_is_inspected_is_not_terminated():
    detector = CommandDetector(CommandDetectorConfig(stall_seconds=1, snapshot_seconds=10))
    for now in range(3):
        request = detector.process_sample(CommandSample(seconds=now, runnable=now, progress=1))
    assert isinstance(request, EvidenceRequest)
    moved = CommandSample(seconds=3, runnable=3, progress=2, snapshot=DiagnosticSnapshot())
    assert detector.process_sample(moved) is None


def test_a_day_of_silence_takes_few_snapshots_and_no_verdict():
    assert collect_labels(86400, lambda now: {}, step=10) == ["inconclusive"] * 14


@pytest.mark.parametrize(("interval", "timeout"), [(1, 300), (100, 2000)])
def test_with_no_timeout_given_a_pause_may_be_long(interval, timeout):
    def fields(now):
        return {"progress": 1, "max_progress_interval": interval}

    assert set(collect_labels(timeout, fields, step=5)) == {"inconclusive"}
    assert collect_labels(timeout + 10, fields, step=5)[-1] == "hang (host_deadlock)"


def test_starved_time_is_not_silence():
    assert collect_labels(9, lambda now: {"runnable": now / 10}, stall_seconds=1) == []


@pytest.mark.parametrize(
    ("readings", "label"),
    [
        ({"tensor_percent": 0, "memory_traffic_percent": 0}, "hang (kernel_spin)"),
        ({"tensor_percent": 37, "memory_traffic_percent": 5}, "over_budget"),
        ({}, "over_budget"),
    ],
)
def test_at_a_timeout_a_busy_gpu_is_a_hang_only_if_it_does_no_work(readings, label):
    fields = {"uses_gpu": True, "gpu": GpuSample(utilisation=100, **readings), "deadline": 3}
    assert collect_labels(5, lambda now: fields) == [label]


@pytest.mark.parametrize("cpu_share", [0, 1])
@pytest.mark.parametrize(
    ("progress", "deadline", "label"), [(1, None, "hang (unknown)"), (0, 3, "over_budget")]
)
def test_host_activity_gives_no_cause_on_a_shared_gpu(cpu_share, progress, deadline, label):
    def get_fields(now):
        process = ProcessSample(cpu_seconds=cpu_share * now, resident_bytes=1, processes=1)
        gpu = {"uses_gpu": True, "gpu": GpuSample(is_shared=True)}
        return gpu | {"process": process, "progress": progress, "deadline": deadline}

    assert collect_labels(5, get_fields, stall_seconds=None if deadline else 3) == [label]


REDUCE = ["all_reduce (torch/distributed/distributed_c10d.py:9)", "train (job.py:5)"]
BARRIER = ["barrier (torch/distributed/distributed_c10d.py:7)", "train (job.py:8)"]
LOAD = ["load (job.py:2)", "train (job.py:4)"]


@pytest.mark.parametrize(
    ("stacks", "summary"),
    [
        ([REDUCE, REDUCE], None),
        ([LOAD, LOAD[1:]], None),
        ([LOAD, REDUCE], "Rank 0 diverged from rank 1."),
        ([REDUCE, REDUCE, BARRIER], "Rank 2 diverged from ranks 0, 1."),
        ([[], [], REDUCE], "Ranks 0, 1 diverged from rank 2."),
        ([REDUCE, BARRIER], "The ranks wait in different collectives."),
    ],
)
def test_which_rank_diverged(stacks, summary):
    divergence = find_divergence([Rank(number=n, frames=frames) for n, frames in enumerate(stacks)])
    assert (divergence and divergence.summary) == summary


@pytest.mark.parametrize(
    ("fields", "is_hang"),
    [
        (lambda now: {"io_bytes": int(now * 1.1e6)}, False),
        (lambda now: {"io_bytes": int(1 + now // 2.5) * 10**7}, False),
        (lambda now: {"io_bytes": int(now * 1e5)}, True),
        (lambda now: {"io_bytes": int(now // 2) * 300_000}, True),
        (lambda now: {"io_bytes": int(now * 9e6), "output_bytes": int(now * 3e6)}, True),
        (lambda now: {"io_bytes": int(min(now, 5) * 1e9)}, True),
        (lambda now: {"engine_progress": int(now)}, False),
    ],
    ids=["steady", "bursts", "logging", "small-files", "output-flood", "finished", "engine"],
)
def test_only_sustained_bulk_io_or_engine_work_pauses_the_timer(fields, is_hang):
    labels = collect_labels(
        30, lambda now: {"progress": 1} | fields(now), stall_seconds=3, snapshot_seconds=60
    )
    assert [label.split()[0] for label in labels] == ["hang"] * is_hang


def test_bulk_io_at_a_tests_timeout_is_not_a_hang():
    labels = collect_labels(5, lambda now: {"io_bytes": int(now * 5e6), "deadline": 3})
    assert labels == ["over_budget"]


def test_a_scheduler_stall_needs_no_timeout():
    stall = Diagnosis(verdict="hang", cause="admission_stall", summary="Stuck.")
    labels = collect_labels(2, lambda now: {"engine_stall": stall if now > 1 else None})
    assert labels == ["hang (admission_stall)"]


def diagnose_samples(fields_by_second, **config):
    detector = CommandDetector(CommandDetectorConfig(snapshot_seconds=10, **config))
    for now, fields in enumerate(fields_by_second):
        sample = CommandSample(seconds=now, runnable=now, **fields)
        if isinstance(decision := detector.process_sample(sample), EvidenceRequest):
            sample.snapshot = DiagnosticSnapshot()
            decision = detector.process_sample(sample)
    return decision


def test_a_missed_prediction_that_ends_is_a_pass_with_its_slowdown():
    stalled = {"progress": 2, "max_progress_interval": 0.5}
    exited = {"progress": 3, "exit_status": {"returncode": 0}}
    diagnosis = diagnose_samples([stalled] * 100 + [exited])
    assert (diagnosis.verdict, diagnosis.slowdown.seconds) == ("pass", 100)
    diagnosis = diagnose_samples([stalled] * 301)
    assert (diagnosis.verdict, diagnosis.by_timeout) == ("hang", True)


@pytest.mark.parametrize(
    ("output_sizes", "verdict"),
    [
        ([1, 2, 2, 2, 2], "inconclusive"),
        ([1, 2, 3, 4, 5], "pass"),
        ([1] * 6 + [2] * 6 + [3] * 5, "pass"),
    ],
    ids=["stalled", "advancing", "normal-pause"],
)
def test_a_clean_exit_on_sigterm_passes_unless_it_was_stalled(output_sizes, verdict):
    shutdown = {"output_bytes": 99, "is_terminating": True}
    exited = shutdown | {"exit_status": {"returncode": 0, "interrupted": True}}
    samples = [*({"output_bytes": size} for size in output_sizes), shutdown, exited]
    assert diagnose_samples(samples).verdict == verdict
