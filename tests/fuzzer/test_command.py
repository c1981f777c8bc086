import signal

import pytest
from support.cli import read_report, run_stallscope, start_stallscope, wait_until

from stallscope.harness import InputError, fuzz, run, shrink


def test_a_planted_fault_is_found_shrunk_and_reproduced(tmp_path):
    result = fuzz(fault="cancel-leak", max_findings=1, device="cpu", out=tmp_path / "run")
    (finding,) = result.report.findings
    assert (finding.verdict, finding.minimal.outcome) == ("hang", "exact")
    assert len(finding.minimal.requests) == 1
    scenario = result.folder / finding.minimal.scenario
    for fault, label in ((None, finding.label), ("none", "pass")):
        rerun = run(scenario, fault=fault, device="cpu", out=tmp_path / str(fault))
        assert [case.label for case in rerun.report.cases] == [label]
    assert shrink(result.folder).report.findings[0].minimal.requests == finding.minimal.requests


def test_a_healthy_engine_has_no_finding(tmp_path):
    process = run_stallscope("fuzz", "--budget", "8s", "--device", "cpu", "--out", tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr
    assert [case["verdict"] for case in read_report(tmp_path)["cases"]] == ["pass"]


def test_an_interrupt_leaves_a_report_and_no_process(tmp_path):
    with start_stallscope("fuzz", "--device", "cpu", "--out", tmp_path) as process:
        wait_until(lambda: any(tmp_path.glob("cases/*")))
        process.send_signal(signal.SIGINT)
        assert process.wait() == 3
    assert read_report(tmp_path)["state"] == "interrupted"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": "0"}, "--budget"),
        ({"seed": -1}, "seed"),
        ({"max_findings": 0}, "--max-findings"),
        ({"fault": "leak"}, "unknown fault"),
        ({"pid": 1}, "--url"),
    ],
)
def test_an_invalid_option_is_named_before_anything_starts(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        fuzz(out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
