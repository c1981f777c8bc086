"""The server detector when other clients send the requests, and behind a load balancer."""

import itertools

import pytest
from support.server_samples import (
    INTERVAL_SECONDS,
    PASSIVE,
    SPINNING_GPU,
    feed_samples,
    find_label,
    find_verdict,
    make_metrics,
    make_process,
)

from stallscope.harness.targets.server.replicas import ReplicaTracker
from stallscope.harness.targets.server.workloads.records import RequestProgress


@pytest.mark.parametrize(
    "fields",
    [make_metrics(0, kv_usage=0.3), make_metrics(1) | {"engine_state": "iterating"}],
    ids=["leaked blocks", "stale gauge"],
)
def test_passive_idle_server_is_not_a_deadlock(fields):
    idle_process = make_process(0) | {"is_self_contained": True}
    assert find_label(lambda now: fields | idle_process, seconds=40, **PASSIVE) == (None, None)
    found = find_label(lambda now: make_metrics(1) | idle_process, **PASSIVE)
    assert found == ("hang (host_deadlock)", 2.25)


def test_requests_sent_into_a_stall_do_not_hide_it():
    def get_fields(now):
        count = 2 + int(2 * now)
        workload = RequestProgress(number=1, started_count=count, active_count=count)
        return make_metrics() | {"gpu": SPINNING_GPU, "workload": workload}

    assert find_label(get_fields) == ("hang (kernel_spin)", 1.5)


def test_passive_status_follows_idle_busy_stalled_and_recovered():
    def get_fields(now):
        if 500 <= now < 510:
            return make_metrics(finished_work=now, kv_usage=0.1)
        is_stalled = 510 <= now < 520
        return make_metrics(
            0, int(is_stalled), finished_work=510 * (now > 500), kv_usage=0, admission_attempts=now
        )

    statuses = [each.status for _, _, each in feed_samples(get_fields, seconds=530, **PASSIVE)]
    changes = [status for status, _ in itertools.groupby(statuses)]
    assert changes == ["idle", "busy", "stalled", "idle"]


@pytest.mark.parametrize(("running_count", "label"), [(0, None), (2, "crash")])
def test_passive_loss_of_the_server_is_a_crash_only_under_load(running_count, label):
    def get_fields(now):
        metrics = make_metrics(running_count, finished_work=min(now, 5))
        return metrics | {"is_refusing_connections": now > 5}

    assert find_label(get_fields, **PASSIVE)[0] == label


@pytest.mark.parametrize("has_start_times", [True, False])
def test_stalled_replica_is_found_beside_a_working_one(has_start_times):
    tracker = ReplicaTracker()

    def get_fields(now):
        index = int(now / INTERVAL_SECONDS) % 3
        scrape = [
            make_metrics(0, 1, finished_work=70, kv_usage=0),
            make_metrics(3, 0, finished_work=9000 + now, kv_usage=0.4),
            make_metrics(0, 0, finished_work=300, kv_usage=0),
        ][index]["metrics"]
        scrape.start_time = index if has_start_times else None
        return {"metrics": tracker.add_scrape(scrape)}

    hang, now = find_verdict(get_fields, prefill_seconds=1)
    assert (hang.cause, now < 15) == ("admission_stall", True)
    assert "one of 3 replicas" in " ".join(hang.why)


def test_restarted_server_is_one_replica_again():
    tracker = ReplicaTracker()
    tracker.add_scrape(make_metrics(finished_work=5000)["metrics"])
    totals = [tracker.add_scrape(make_metrics(finished_work=n)["metrics"]) for n in range(30)]
    assert (totals[-1].replica_count, totals[-1].finished_work) == (1, 5029)
