import json
import shutil

import jsonschema
import pytest
from support.cli import ROOT, read_report, run_stallscope
from support.saved_runs import (
    SAVED_RUN,
    make_case,
    make_evidence,
    make_hang,
    make_report,
    make_report_with_text,
    save_run,
)

from stallscope.reports.schema.json_schema import render_json_schema
from stallscope.reports.store.atomic import write_atomically, write_json
from stallscope.reports.store.run_directory import MAX_REPORT_BYTES, RunDirectory
from stallscope.scenarios.errors import InputError

SCHEMA = ROOT / "docs" / "report.schema.json"


def test_the_published_schema_is_current():
    hint = "python -m stallscope.reports.schema.json_schema > docs/report.schema.json"
    assert json.loads(SCHEMA.read_bytes()) == json.loads(render_json_schema()), hint


def test_the_published_schema_accepts_our_reports_and_refuses_others():
    validator = jsonschema.Draft202012Validator(json.loads(SCHEMA.read_bytes()))
    validator.check_schema(validator.schema)
    validator.validate(read_report(SAVED_RUN))
    report = make_report_with_text("text").model_dump(mode="json")
    validator.validate(report)
    report["cases"][0]["verdict"] = "stuck"
    assert not validator.is_valid(report)


def test_a_run_saved_by_the_first_version_opens_whole(tmp_path):
    """Never regenerate this directory to make the test pass: users have such directories too."""

    def contains(actual, expected):
        if isinstance(expected, dict):
            return all(
                key in actual and contains(actual[key], value) for key, value in expected.items()
            )
        if isinstance(expected, list):
            return len(actual) == len(expected) and all(map(contains, actual, expected))
        return actual == expected

    directory = shutil.copytree(SAVED_RUN, tmp_path / "run")
    assert contains(
        RunDirectory.open(directory).read_report().model_dump(mode="json"), read_report(SAVED_RUN)
    )
    process = run_stallscope("report", directory)
    assert (process.returncode, process.stderr) == (1, "")
    assert "Replayed 4 timelines: none differ." in process.stdout
    assert "Passes at 4,096 tokens, fails at 4,097" in (directory / "report.html").read_text()
    process = run_stallscope("compare", SAVED_RUN, directory)
    assert process.returncode == 0
    assert "Known failures" in process.stdout
    assert run_stallscope("bundle", directory).returncode == 0
    assert "fault: kernel-barrier" in (directory / "bundle.issue.md").read_text()
    assert read_report(directory) == read_report(SAVED_RUN)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "is damaged"),
        (lambda text: text[: len(text) // 2], "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: "[" * 100_000, "is damaged"),
        (lambda text: text.replace("It finished.", "\udcff"), "is damaged"),
        (lambda text: text.replace('"tokens": 4096', '"tokens": "many"'), "cases.0.tokens"),
        (lambda text: text.replace('"pass"', '"wedged"'), "newer stallscope: cases.0.verdict"),
        (lambda text: '{"schema_version": 2}', "format 2 .* upgrade stallscope"),
    ],
)
def test_a_damaged_or_newer_report_gets_a_clear_message(tmp_path, damage, message):
    path = save_run(tmp_path / "run", make_case()) / "report.json"
    path.write_text(damage(path.read_text()), errors="surrogateescape")
    with pytest.raises(InputError, match=message):
        RunDirectory.open(path).read_report()


def test_a_report_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "report.json").open("wb") as file:
        file.truncate(MAX_REPORT_BYTES + 1)
    with pytest.raises(InputError, match="larger than the limit"):
        RunDirectory.open(tmp_path).read_report()


@pytest.mark.parametrize("command", ["report", "bundle", "compare", "merge"])
def test_each_command_refuses_what_is_not_a_run(tmp_path, command):
    arguments = {"compare": [tmp_path], "merge": ["--out", tmp_path / "out"]}.get(command, [])
    process = run_stallscope(command, tmp_path, *arguments)
    assert process.returncode == 2
    assert "not a run directory" in process.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["report.json", "report.html", "junit.xml", "summary.md"])
def test_a_users_file_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="already holds"):
        RunDirectory.create(tmp_path)


def test_runs_of_one_second_get_a_directory_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda _: "noon")
    assert [RunDirectory.create(None).path.name for _ in range(3)] == ["noon", "noon-2", "noon-3"]


def test_any_id_has_a_directory_of_its_own_inside_the_run(tmp_path):
    ids = ["..", "../x", "/etc", "a/b", "a-b", "a b", "", "é", "x" * 999, "t.py::test[a]"]
    directories = {RunDirectory(tmp_path).get_case_directory(case_id) for case_id in ids}
    assert len(directories) == len(ids)
    for directory in directories:
        directory.mkdir(parents=True)
        assert directory.resolve().parent == tmp_path.resolve() / "cases"


def test_a_failed_write_leaves_the_old_file(tmp_path):
    write_atomically(tmp_path / "file", "old")
    with pytest.raises(UnicodeError):
        write_atomically(tmp_path / "file", "\udc80")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_evidence_leaves_a_large_report_only_when_its_case_file_has_it(tmp_path):
    directory, shared = RunDirectory.create(tmp_path), make_evidence()
    cases = [make_hang(tokens, evidence=shared) for tokens in range(1, 204)]
    cases.append(make_hang(999, kernel="another", evidence=shared))
    for case in cases[-3:]:
        directory.get_case_directory(case.id).mkdir()
        write_json(directory.get_case_directory(case.id) / "case.json", case)
    directory.save_report(make_report(*cases))
    assert [case.tokens for case in directory.read_report().cases if not case.evidence] == [
        202,
        203,
    ]
    assert all(case.evidence for case in cases)
