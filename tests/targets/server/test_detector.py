"""The server detector, on recorded timelines and on simulated ones."""

import itertools
import random
from pathlib import Path

import pytest
from support.server_samples import (
    ANSWERED,
    PASSIVE,
    RELEASED_RULES,
    SHORT_TIMEOUTS,
    SPINNING_GPU,
    WORKING_GPU,
    feed_samples,
    find_label,
    find_verdict,
    make_metrics,
    make_probe,
    make_process,
    make_rank,
    make_stream,
    stall_at_ten,
)

from stallscope.harness.targets.replay import replay_timeline
from stallscope.harness.targets.server.detector import ServerDetector
from stallscope.harness.targets.server.replicas import ReplicaTracker
from stallscope.harness.targets.server.samples import (
    ServerDetectorConfig,
    ServerSample,
)
from stallscope.harness.targets.server.workloads.records import RequestProgress
from stallscope.harness.watchdog.samples import GpuSample

TIMELINES = {
    "vllm-never-admitted": "hang (admission_stall)",
    "vllm-healthy": "pass",
    "vllm-0.20-probe-spin": "hang (kernel_spin)",
    "vllm-0.20-pid-spin": "hang (kernel_spin)",
    "vllm-0.20-probe-spin-no-gpm": "hang (kernel_spin)",
    "vllm-0.20-pid-admission": "hang (admission_stall)",
    "vllm-0.20-passive-spin": "hang (kernel_spin)",
    "sglang-0.5.17-probe-spin": "hang (kernel_spin)",
    "vllm-0.19-probe-two-ranks": "hang (rank_divergence)",
    "vllm-0.19-probe-admission": "hang (admission_stall)",
}


@pytest.mark.parametrize(("name", "label"), TIMELINES.items())
def test_recorded_timeline_replays_to_its_verdict(name, label):
    assert replay_timeline(Path(__file__).with_name("timelines") / f"{name}.jsonl").label == label


@pytest.mark.parametrize("has_probe", [True, False])
@pytest.mark.parametrize("has_gpm", [True, False])
def test_long_attention_calls_of_a_recorded_256k_prefill_are_not_a_spin(has_probe, has_gpm):
    path = Path(__file__).with_name("timelines") / "vllm-0.20-256k-end.jsonl"
    header, *lines = path.read_text().splitlines()
    detector = ServerDetector(ServerDetectorConfig.from_saved(header))
    samples = [ServerSample.from_saved(line) for line in lines]
    for sample in samples:
        sample.probe = sample.probe if has_probe else None
        if not has_gpm:
            sample.gpu.sm_percent = sample.gpu.tensor_percent = None
            sample.gpu.memory_traffic_percent = None
    diagnoses = filter(None, map(detector.process_sample, samples))
    assert [diagnosis.verdict for diagnosis in diagnoses] == ["pass"]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("signal", ["stream", "counter", "gauge"])
def test_steps_that_grow_with_position_are_never_suspected(signal, seed):
    generator = random.Random(seed)
    first_seconds, growth = generator.uniform(0.1, 100), generator.uniform(0, 2)

    def get_fields(now):
        step_count = 0
        while (now := now - first_seconds * (1 + growth * step_count)) >= 0:
            step_count += 1
        if signal == "gauge":
            return make_metrics(kv_usage=step_count / 10_000)
        stream = make_stream(step_count) if signal == "stream" else {}
        return make_metrics(finished_work=step_count) | stream

    found = find_label(get_fields, signal, seconds=900, interval_seconds=1, **SHORT_TIMEOUTS)
    assert found == (None, None)


@pytest.mark.parametrize(
    ("get_evidence", "expected_seconds"),
    [
        (lambda now: make_metrics(0, 1, kv_usage=0, admission_attempts=now), 1.25),
        (lambda now: make_metrics(0, 1, kv_usage=0, update_time=now), 1.25),
        (lambda now: {"engine_response_count": int(4 * now)}, 1.25),
        (lambda now: {"gpu": GpuSample(utilisation=0)} | make_process(now / 7), 2),
        (lambda now: {}, 10),
    ],
)
def test_empty_batch_is_an_admission_stall_sooner_with_more_evidence(
    get_evidence, expected_seconds
):
    found = find_label(lambda now: make_metrics(0, 1, kv_usage=0) | get_evidence(now))
    assert found == ("hang (admission_stall)", expected_seconds)


def test_short_timeout_shortens_the_wait_for_an_empty_batch():
    hang, now = find_verdict(lambda now: make_metrics(0, 1, kv_usage=0), **SHORT_TIMEOUTS)
    assert (hang.cause, hang.by_timeout, now) == ("admission_stall", True, 1)


def queue_after_batch(now):
    if now < 1:
        return make_metrics(1, 1, kv_usage=0.5)
    return make_metrics(0, 2, kv_usage=0, finished_work=1)


@pytest.mark.parametrize(
    ("get_evidence", "prefill_seconds"),
    [
        (lambda now: {}, 30),
        (make_process, 1),
        (lambda now: {"gpu": WORKING_GPU}, 1),
        (lambda now: {"engine_state": "blocked"}, 1),
    ],
)
def test_stale_gauges_in_a_long_first_step_are_not_a_stall(get_evidence, prefill_seconds):
    def get_fields(now):
        return queue_after_batch(now) | get_evidence(now)

    assert find_label(get_fields, seconds=100, prefill_seconds=prefill_seconds) == (None, None)


def test_admission_stall_is_found_after_other_clients_were_served():
    hang, now = find_verdict(queue_after_batch, prefill_seconds=1)
    assert (hang.cause, hang.by_timeout, now) == ("admission_stall", False, 11)
    assert "9,000" not in hang.summary


@pytest.mark.parametrize(
    ("get_update_time", "is_iterating", "expected"),
    [
        (lambda now: 5, True, ("hang (admission_stall)", 1.25)),
        (lambda now: None, True, ("hang (admission_stall)", 10)),
        (lambda now: now, True, (None, None)),
        (lambda now: 5, False, (None, None)),
    ],
    ids=["queued", "no update time", "not yet received", "in a long step"],
)
def test_request_that_gauges_omit(get_update_time, is_iterating, expected):
    tracker = ReplicaTracker()

    def get_fields(now):
        scrape = make_metrics(0, 0, kv_usage=0, update_time=get_update_time(now))["metrics"]
        return {
            "metrics": tracker.add_scrape(scrape),
            "engine_response_count": int(4 * now) * is_iterating,
        }

    settings = {"has_stale_gauges": True, "prefill_seconds": 1}
    assert find_label(get_fields, "counter", seconds=100, **settings) == expected


def test_queue_behind_other_traffic_is_inconclusive():
    def get_fields(now):
        return make_metrics(4, 1, finished_work=now // 1, kv_usage=0.9, admission_attempts=now)

    assert find_label(get_fields, budget_seconds=300)[0] == "inconclusive"


def test_constant_gauge_is_allowed_the_time_of_the_whole_prompt():
    assert find_label(stall_at_ten, **SHORT_TIMEOUTS) == ("hang (unknown)", 10 + 45)
    found = find_label(stall_at_ten, linear_seconds=50, **SHORT_TIMEOUTS)
    assert found == ("hang (unknown)", 10 + 200)


def test_missed_prediction_is_a_suspicion_and_then_a_timeout():
    decisions = ((now, each) for now, each, _ in feed_samples(stall_at_ten) if each)
    (suspicion_time, suspicion), (hang_time, hang) = itertools.islice(decisions, 2)
    assert (suspicion_time, suspicion.provisional) == (55, True)
    assert (hang_time, hang.verdict, hang.by_timeout) == (310, "hang", True)


@pytest.mark.parametrize(
    "get_pause",
    [
        lambda now: make_metrics(kv_usage=0.1) | make_process(now),
        lambda now: make_metrics(0, 0, deferred_count=1, kv_usage=0, admission_attempts=now),
        lambda now: make_metrics(0, 1, kv_usage=0, is_suspended=True),
        lambda now: make_metrics(0, 1, kv_usage=0) | {"engine_state": "suspended"},
        lambda now: make_probe([make_rank(now)], ["graph_capture"]) | {"gpu": SPINNING_GPU},
        lambda now: make_probe([make_rank(now, earlier_seconds=0.1)]) | {"gpu": WORKING_GPU},
    ],
    ids=["CPU fallback", "deferred", "asleep", "paused", "graph capture", "slow kernel"],
)
def test_long_pause_that_ends_is_a_pass(get_pause):
    def get_fields(now):
        if now < 200:
            return get_pause(now)
        return make_metrics(0, 1, kv_usage=0) | (ANSWERED if now > 201 else {})

    assert find_label(get_fields)[0] == "pass"


def test_pass_after_a_suspicion_states_the_slowdown():
    diagnosis, _ = find_verdict(lambda now: stall_at_ten(now) | (ANSWERED if now >= 90 else {}))
    assert (diagnosis.verdict, diagnosis.slowdown.seconds) == ("pass", 80)


def test_suspended_engine_is_never_a_hang():
    diagnosis, now = find_verdict(lambda now: make_metrics(0, 1, kv_usage=0, is_suspended=True))
    assert (diagnosis.verdict, now) == ("inconclusive", 300)
    assert "asleep or paused" in diagnosis.summary


@pytest.mark.parametrize(
    ("get_evidence", "label"),
    [
        (lambda now: make_process(min(now, 10)), "hang (host_deadlock)"),
        (lambda now: make_process(0), "hang (unknown)"),
        (make_process, "hang (host_spin)"),
        (lambda now: make_process(now) | {"gpu": GpuSample(utilisation=100)}, "hang (kernel_spin)"),
        (lambda now: make_process(now, count=3 - (now > 10)), "hang (engine_dead)"),
        (lambda now: make_process(now, stopped=[7] * (now > 10)), "hang (process_stopped)"),
        (lambda now: {"health_status": 503 if now > 10 else 200}, "hang (engine_dead)"),
        (lambda now: make_process(now, count=3 + (now > 10)), None),
        (lambda now: {"runnable": min(now, 10) + now / 100}, None),
    ],
)
def test_other_evidence_names_or_excuses_a_stall(get_evidence, label):
    assert find_label(lambda now: stall_at_ten(now) | get_evidence(now))[0] == label


@pytest.mark.parametrize(
    ("fields", "settings", "expected_seconds"),
    [
        ({"is_self_contained": True}, {}, 10),
        ({"is_self_contained": True, "gpu": GpuSample(utilisation=0)}, {"uses_gpu": True}, 10.25),
        ({"is_self_contained": True, "gpu": GpuSample(is_shared=True)}, {"uses_gpu": True}, 300),
        ({"is_self_contained": False}, {}, 300),
    ],
    ids=["CPU server", "idle GPU", "unattributed GPU", "proxy"],
)
def test_idle_process_is_evidence_only_if_it_does_the_work(fields, settings, expected_seconds):
    hang, now = find_verdict(
        lambda now: make_process(0) | fields, "none", prefill_seconds=1, **settings
    )
    assert now == pytest.approx(expected_seconds, abs=0.25)
    assert hang.by_timeout == (expected_seconds == 300)


def test_one_preemption_is_healthy_and_many_are_a_livelock():
    once = find_label(lambda now: make_metrics(kv_usage=(now if now < 50 else now - 50) / 1000))
    assert once == (None, None)
    assert find_label(lambda now: make_metrics(kv_usage=now % 5 / 10)) == ("hang (livelock)", 15)


@pytest.mark.parametrize(("preemption_rate", "label"), [(0, None), (1, "hang (livelock)")])
def test_client_that_cancels_and_retries_is_not_a_livelock(preemption_rate, label):
    def get_fields(now):
        return make_metrics(kv_usage=now % 5 / 10, preemption_count=now // 5 * preemption_rate)

    assert find_label(get_fields, seconds=60, **PASSIVE)[0] == label


def test_unresponsive_server_is_evidence_only_if_health_never_waits_for_the_engine():
    def get_fields(now):
        responses = {"health_response_count": int(min(now, 10) * 4)}
        return make_metrics() | make_stream(int(min(now, 10))) | responses

    def block_health_earlier(now):
        return get_fields(now) | (
            {"health_response_count": 4, "is_poll_overdue": True} if 1 < now < 5 else {}
        )

    assert find_label(get_fields, "stream") == ("hang (unknown)", 16)
    found = find_label(get_fields, "stream", has_nonblocking_health=False, **SHORT_TIMEOUTS)
    assert found == ("hang (unknown)", 25)
    assert find_label(block_health_earlier, "stream")[1] == 310
    assert find_label(lambda now: get_fields(now) | make_process(now), "stream")[1] == 310


def test_stream_starved_by_another_slot_is_inconclusive():
    def get_fields(now):
        return make_metrics(2, finished_work=None) | make_stream(int(min(now, 10)))

    found = find_label(get_fields, "stream", seconds=1000, **SHORT_TIMEOUTS)
    assert found == ("inconclusive", 10 + 800)


def test_server_without_a_progress_signal_hangs_only_by_timeout():
    hang, now = find_verdict(lambda now: {}, "none", seconds=700)
    assert (hang.label, hang.by_timeout, now) == ("hang (unknown)", True, 20 * 30)
    assert find_label(lambda now: {}, "none", budget_seconds=5) == ("inconclusive", 5.25)


def test_released_timelines_without_a_progress_signal_stay_inconclusive():
    def stop_scrapes(now):
        return stall_at_ten(now) | {"scrape_count": int(min(now, 10) * 4)}

    assert find_label(lambda now: {}, "none", **RELEASED_RULES) == ("inconclusive", 120)
    assert find_label(lambda now: make_process(0), "none", **RELEASED_RULES)[0] == "inconclusive"
    assert find_label(stop_scrapes, **RELEASED_RULES)[0] == "inconclusive"


def test_budget_does_not_hide_a_hang():
    assert find_label(stall_at_ten, budget_seconds=5)[0] == "over_budget"
    assert find_label(stall_at_ten, budget_seconds=20, **SHORT_TIMEOUTS)[0] == "hang (unknown)"


@pytest.mark.parametrize(
    "gpu", [SPINNING_GPU, GpuSample(utilisation=100, memory_utilisation=0)], ids=["GPM", "no GPM"]
)
def test_spin_is_found_with_and_without_the_probe(gpu):
    hang, now = find_verdict(lambda now: make_probe([make_rank(now)]) | {"gpu": gpu})
    assert (hang.cause, hang.by_timeout, now) == ("kernel_spin", False, 1)
    assert (hang.location.layer, hang.location.rank) == (5, 0)
    assert "step 4" in hang.location.summary
    assert find_label(lambda now: make_metrics() | {"gpu": gpu}) == ("hang (kernel_spin)", 1.5)


def test_spin_without_gpm_must_outlast_the_earlier_time_of_its_layer():
    gpu = {"gpu": GpuSample(utilisation=100, memory_utilisation=0)}
    found = find_label(lambda now: make_probe([make_rank(now, earlier_seconds=3)]) | gpu)
    assert found == ("hang (kernel_spin)", 3)


def test_kernel_that_loops_over_memory_is_a_suspicion():
    def get_fields(now):
        probe = make_probe([make_rank(now, earlier_seconds=0.1)])
        return probe | make_process(now) | {"gpu": WORKING_GPU}

    decisions = ((now, each) for now, each, _ in feed_samples(get_fields) if each)
    (suspicion_time, suspicion), (hang_time, hang) = itertools.islice(decisions, 2)
    assert (suspicion_time, suspicion.provisional, suspicion.location.layer) == (5, True, 5)
    assert (hang_time, hang.cause, hang.by_timeout) == (300, "kernel_spin", True)


@pytest.mark.parametrize(("cpu_share", "by_timeout"), [(0, False), (1, True)])
def test_rank_that_is_behind_on_the_host_is_named_though_its_peers_spin(cpu_share, by_timeout):
    def get_fields(now):
        ranks = [make_rank(now, 0, 4), make_rank(now, 1, 2, False), make_rank(now, 2, 2, False)]
        gpu = SPINNING_GPU.model_copy(update={"utilisation_by_index": {0: 100, 1: 0, 2: 0}})
        cpu_seconds = {20: now, 21: now * cpu_share, 22: now * cpu_share}
        fields = {"gpu": gpu, "rank_cpu_seconds": cpu_seconds, "is_self_contained": True}
        return make_probe(ranks) | make_process(now) | fields

    hang, _ = find_verdict(get_fields, uses_gpu=True, prefill_seconds=1)
    assert (hang.cause, hang.location.rank, hang.by_timeout) == ("rank_divergence", 1, by_timeout)


def test_probed_admission_stall_states_the_block_counts():
    pool = {"name": "KV", "required_blocks": 900, "free_blocks": 799, "total_blocks": 800}
    refusal = {"request_index": 0, "prompt_tokens": 31_000, "pools": [pool]}

    def get_fields(now):
        idle = {"idle_iteration_count": int(500 * now), "idle_seconds": now, "refusal": refusal}
        return make_probe(running_count=0, waiting_count=1, **idle)

    hang, now = find_verdict(get_fields, **PASSIVE)
    assert (hang.cause, now) == ("admission_stall", 0.5)
    assert "31,000" in hang.summary
    assert "requires 900 blocks of the KV pool; 799 of 800 are free" in " ".join(hang.why)


@pytest.mark.parametrize(
    ("state", "overtaken_count", "label"),
    [("waiting", 0, None), ("preempted", 3, None), ("waiting", 500, "hang (starvation)")],
)
def test_only_an_overtaken_request_is_starved(state, overtaken_count, label):
    def get_fields(now):
        request = {"index": 0, "state": state, "prompt_tokens": 70_000}
        request |= {"age_seconds": now, "stalled_seconds": now, "overtaken_count": overtaken_count}
        return make_probe(finished_tokens=int(100 * now), waiting_count=1, requests=[request])

    assert find_label(get_fields, **PASSIVE)[0] == label


def test_step_that_ends_in_the_final_sample_is_counted():
    def get_fields(now):
        idle = make_metrics(running_count=0)
        workload = RequestProgress(number=1, begun=True, done=9001, active_count=0)
        return idle if now < 4 else idle | ANSWERED | {"workload": workload}

    _, diagnosis, detector = next(each for each in feed_samples(get_fields, "stream") if each[1])
    assert (diagnosis.verdict, detector.state.longest_step_seconds) == ("pass", 4)


def test_gap_in_a_trace_is_not_a_stall():
    gap = make_metrics(0) | {"workload": RequestProgress(number=1, active_count=0)}
    assert find_label(lambda now: gap, **SHORT_TIMEOUTS) == (None, None)


def test_checkpoint_restores_the_timers():
    *_, (_, _, detector) = feed_samples(stall_at_ten, seconds=30)
    restored = ServerDetector(detector.config)
    restored.restore_checkpoint(detector.create_checkpoint())
    assert restored.state == detector.state
    assert restored.state.stalled.seconds == 19.75
