from support.cli import run_stallscope

from stallscope.harness.drill import runner
from stallscope.harness.drill.controls import CONTROLS, Control
from stallscope.harness.drill.expectations import EXPECTED
from stallscope.harness.drill.job import DrillJob
from stallscope.harness.engine.faults import FAULTS
from stallscope.harness.runner.listener import RunListener
from stallscope.scenarios.catalog import list_hybrid_reproductions, list_reproductions


def test_each_reproduction_has_a_scenario_a_fault_and_an_expectation():
    assert list_reproductions().keys() == FAULTS.keys()
    assert EXPECTED.keys() == FAULTS.keys() | list_hybrid_reproductions().keys()


def run_drill(names, directory):
    """Returns the output line of each name."""
    process = run_stallscope("drill", *names, "--device", "cpu", "--out", directory)
    assert process.returncode == 0, process.stdout + process.stderr
    return {line.split()[0]: line for line in process.stdout.splitlines()}


def test_every_reproduction_is_diagnosed(tmp_path):
    lines = run_drill(EXPECTED, tmp_path)
    assert [name for name in EXPECTED if " right " not in lines[name]] == ["int32-offset"]


def test_every_control_passes(tmp_path):
    lines = run_drill(CONTROLS, tmp_path)
    assert all(lines[name].split()[1:3] == ["pass", "pass"] for name in CONTROLS)
    assert " right " in lines["suspended-job"]


def test_an_ineffective_control_runs_again_at_twice_the_length(tmp_path, monkeypatch):
    scenario = tmp_path / "short.yaml"
    scenario.write_text("model: tiny\ntokens: [64]\nmodes: [single]")
    monkeypatch.setattr(Control, "scenario_path", str(scenario))
    with DrillJob("cpu", RunListener()) as job:
        job.read_environment()
        (result,) = runner.run_drill(["long-kernel"], job, "cpu", tmp_path)
    assert (result.case.tokens, result.case.verdict, result.is_correct) == (128, "pass", None)


def test_an_absent_gpu_is_bad_input(tmp_path):
    process = run_stallscope("drill", "--device", "cuda:99", "--out", tmp_path / "drill")
    assert (process.returncode, "there is no cuda:99" in process.stderr) == (2, True)
