"""The limits on stored incidents."""

from stallscope.harness.monitoring import incidents
from stallscope.harness.monitoring.options import MonitorOptions
from stallscope.harness.targets.base import TargetConfig
from stallscope.reports.schema.evidence import Evidence
from stallscope.reports.schema.report import CaseResult
from stallscope.reports.schema.requests import RequestSpan


def open_store(path):
    target = TargetConfig(url="http://127.0.0.1:1")
    return incidents.open_incident_store(
        MonitorOptions(target, max_disk_mb=32, output_directory=path)
    )


def add_incident(store, cause, timeline_bytes=1, requests=()):
    store.open_directory.path.mkdir()
    store.open_directory.timeline_path.write_bytes(bytes(timeline_bytes))
    evidence = Evidence(requests=list(requests))
    store.save_result(CaseResult(verdict="hang", cause=cause, summary="Stuck.", evidence=evidence))
    store.close_incident()


def test_the_disk_limit_keeps_the_first_and_latest_of_each_fingerprint(tmp_path):
    causes = ["admission_stall"] * 2 + ["kernel_spin"] * 3 + ["admission_stall"] * 5
    with open_store(tmp_path) as store:
        for cause in causes:
            add_incident(store, cause, 3 * 10**6)
    saved = store.directory.read_report()
    expected_ids = [f"incident-{number:04}" for number in (1, 3, 5, 9, 10)]
    assert [case.id for case in saved.cases] == expected_ids
    assert sorted(path.name for path in tmp_path.glob("cases/*")) == expected_ids
    assert (saved.notes[0].endswith(": 5."), saved.has_all_cases) == (True, True)


def test_the_count_limit_holds_even_if_every_fingerprint_differs(tmp_path, monkeypatch):
    monkeypatch.setattr(incidents, "MAX_INCIDENTS", 2)
    with open_store(tmp_path) as store:
        for cause in ("admission_stall", "kernel_spin", "livelock"):
            add_incident(store, cause)
    assert [case.cause for case in store.directory.read_report().cases] == [
        "kernel_spin",
        "livelock",
    ]


def test_the_case_file_has_every_request_and_the_report_names_the_stuck_one(tmp_path):
    requests = [
        RequestSpan(
            index=index,
            prompt_tokens=900 + index,
            state="waiting",
            start_seconds=0,
            stuck=not index,
        )
        for index in range(500)
    ]
    with open_store(tmp_path) as store:
        add_incident(store, "admission_stall", requests=requests)
    (case,) = store.directory.read_report().cases
    assert (case.tokens, len(case.evidence.requests)) == (900, 65)
    assert store.directory.open_case(case.id).load_case().evidence.requests == requests
