"""What `run` does with its options, on real workers and a scripted server."""

import socket
import threading
import zipfile

import pytest
from support.cli import read_report, run_stallscope
from support.scripted_server import start_scripted_server

from stallscope.harness import InputError, bundle, run
from stallscope.harness.errors import RunCancelledError, TargetError
from stallscope.harness.runner.listener import RunListener
from stallscope.harness.targets.engine.target import EngineTarget
from stallscope.reports.schema.report import CaseResult
from stallscope.reports.store.plan import Plan
from stallscope.reports.store.run_directory import RunDirectory, save_startup_log


def test_repeated_lengths_and_modes_all_run(tmp_path):
    arguments = ["--tokens", "16", "--tokens", "100,1K", "--modes", "single", "--modes", "decode"]
    run_stallscope("run", *arguments, "--model", "tiny", "--device", "cpu", "--out", tmp_path)
    cases = [(case["tokens"], case["mode"]) for case in read_report(tmp_path)["cases"]]
    assert cases == [(tokens, mode) for tokens in (16, 100, 1024) for mode in ("single", "decode")]


def test_a_scenario_files_back_end_is_announced_before_its_import(tmp_path, monkeypatch):
    messages = []

    class Listener(RunListener):
        def on_note(self, text):
            messages.append((text, (tmp_path / "imported").exists()))

    monkeypatch.chdir(tmp_path)
    (tmp_path / "theirs.py").write_text("open('imported', 'w').close()\ndef attend(call): pass")
    (tmp_path / "s.yaml").write_text("tokens: 16\nmodes: single\ncpu: {backend: theirs:attend}")
    run("s.yaml", model="tiny", device="cpu", listener=Listener())
    text, was_imported = messages[0]
    assert text.startswith("s.yaml names the back end theirs:attend")
    assert (was_imported, (tmp_path / "imported").exists()) == (False, True)


def test_a_suspicion_is_reported_at_once_and_survives_cancellation(tmp_path, monkeypatch):
    """The engine's result is replaced, because a real suspicion takes many seconds."""
    cancellation, timeouts, reported = threading.Event(), [], []

    def suspect_stall(_, case, context):
        timeouts.append(context.timeouts.stall_after_seconds)
        snapshot = CaseResult(verdict="inconclusive", summary="Late.", provisional=True)
        context.save_result(snapshot)
        context.save_result(snapshot)
        assert context.cancellation.is_set()
        raise RunCancelledError

    class Listener(RunListener):
        def on_suspicion(self, case):
            reported.append(read_report(tmp_path)["cases"][0]["summary"])
            cancellation.set()

    options = {"model": "tiny", "tokens": 16, "modes": "single", "device": "cpu", "out": tmp_path}
    with monkeypatch.context() as patch:
        patch.setattr(EngineTarget, "run_case", suspect_stall)
        report = run(
            stall_after="2m", listener=Listener(), cancellation=cancellation, **options
        ).report
    assert (timeouts, reported, report.exit_code) == ([120], ["Late."], 3)
    assert "--stall-after 120" in report.cases[0].rerun
    assert "suspected stall" in (tmp_path / "report.md").read_text()
    assert run(resume=tmp_path).report.verdict_summary == "1 pass"


def test_a_servers_bundle_describes_no_geometry(tmp_path):
    def fail_request(handler):
        handler.answer(500, {"error": {"message": "failed"}})

    (tmp_path / "config.json").write_text("{}")
    with start_scripted_server(fail_request) as server:
        options = {"url": server.url, "tokens": 64, "modes": "single"}
        result = run(model=tmp_path / "config.json", out=tmp_path / "run", **options)
        with pytest.raises(InputError, match="planned with other cases"):
            run(resume=result.folder, **options | {"tokens": 65})
    assert result.report.notes[0].startswith("--model is ignored")
    assert "python" not in result.report.environment.versions
    with zipfile.ZipFile(bundle(result.folder).path) as archive:
        assert "plan.json" in archive.namelist()
        text = "".join(archive.read(name).decode() for name in archive.namelist()).lower()
    assert [word for word in ("gemma", "head_dim", "layer_count", "bf16") if word in text] == []


def test_a_startup_log_overwrites_nothing_and_leaves_the_directory_usable(tmp_path):
    (tmp_path / "server.log").write_text("the user's")
    path = save_startup_log(tmp_path, "loading\npassword=Zq8planted4Xw")
    assert path.read_text() == "loading\npassword=[removed]"
    assert (tmp_path / "server.log").read_text() == "the user's"
    RunDirectory.create(tmp_path)


def test_a_server_that_fails_to_start_leaves_its_whole_log(tmp_path):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused_socket.getsockname()[1]}"
        with pytest.raises(TargetError, match="The whole log is in"):
            run(url=url, serve="seq 9000; exit 1", out=tmp_path)
    assert len((tmp_path / "server.log").read_text().split()) == 9000


def test_nightly_on_a_server_plans_the_server_suite_and_seeded_traces(tmp_path):
    cancellation = threading.Event()

    class CancelAtStart(RunListener):
        def on_run_start(self, report, directory):
            cancellation.set()

    with start_scripted_server(max_model_len=20_000) as server:
        options = {"url": server.url, "listener": CancelAtStart(), "cancellation": cancellation}
        run("nightly", out=tmp_path, **options)
        cancellation.clear()
        run("nightly", resume=tmp_path, **options)
    cases = [planned.case for planned in Plan.load(RunDirectory(tmp_path)).planned_cases]
    generated = [case for case in cases if case.scenario.startswith("generated-")]
    assert {case.scenario.partition("-")[0] for case in cases} == {"server", "generated"}
    assert len({case.requests for case in generated}) == 14
    assert max(max(case.request_lengths) for case in generated) <= 20_000
