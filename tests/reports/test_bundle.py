import json
import random
import re
import shlex
import zipfile

import pytest
from support.cli import read_report, run_stallscope
from support.saved_runs import (
    make_case,
    make_evidence,
    make_hang,
    make_report,
    make_report_with_text,
    save_run,
)

from stallscope.reports import bundle
from stallscope.reports.store.run_directory import RunDirectory
from stallscope.scenarios.errors import InputError


def create_bundle(path, out=None):
    return bundle.write_bundle(RunDirectory.open(path), out)


def read_zip(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_a_failure_reproduces_from_the_bundle_alone(tmp_path):
    scenario, run, unpacked = tmp_path / "mine.yaml", tmp_path / "run", tmp_path / "unpacked"
    scenario.write_text("model: tiny\ntokens: 4K+1\nmodes: single\nfault: kernel-barrier\n")
    assert run_stallscope("run", scenario, "--device", "cpu", "--out", run).returncode == 1
    scenario.unlink()
    assert run_stallscope("bundle", run, "--out", tmp_path / "bug.zip").returncode == 0
    with zipfile.ZipFile(tmp_path / "bug.zip") as archive:
        archive.extractall(unpacked)
    body = (tmp_path / "bug.issue.md").read_text()
    assert body == (unpacked / "issue.md").read_text()
    headings = re.findall("^### (.*)", body, re.M)[:3]
    assert headings == ["Your current environment", "Describe the bug", "Reproduction"]

    command = re.search("^stallscope (run .*)", body, re.M)[1]
    run_stallscope(*shlex.split(command), "--out", "again", cwd=unpacked)
    (first,), (again,) = read_report(run)["cases"], read_report(unpacked / "again")["cases"]
    assert (again["id"], again["cause"]) == (first["id"], "kernel_spin")
    assert "Replayed 1 timelines: none differ." in run_stallscope("report", unpacked).stdout


def test_only_files_that_stallscope_wrote_are_packed(tmp_path):
    run = save_run(tmp_path / "run", make_hang())
    case_path = run / "cases" / make_hang().id
    case_path.mkdir()
    (case_path / "reproduce.py").write_text("print()")
    for path in (tmp_path / "outside", run / "notes.txt", case_path / "core"):
        path.write_text("private")
    (case_path / "timeline.jsonl").symlink_to(tmp_path / "outside")
    members = read_zip(create_bundle(run).path)
    script = f"cases/{make_hang().id}/reproduce.py"
    reports = {"report.json", "report.md", "report.html", "summary.md", "junit.xml"}
    assert members.keys() == {"issue.md", script, *reports}
    assert f"python3 {script}" in members["issue.md"].decode()


def test_a_linked_case_directory_is_not_followed(tmp_path):
    run = save_run(tmp_path / "run", make_hang())
    (tmp_path / "case.json").write_text("private")
    (run / "cases" / make_hang().id).symlink_to(tmp_path)
    assert not [name for name in read_zip(create_bundle(run).path) if name.startswith("cases")]


def test_a_huge_run_stays_under_githubs_limit_and_lists_omitted_files(tmp_path):
    cases = [make_hang(tokens) for tokens in (1, 2, 3)]
    run = save_run(tmp_path / "run", *cases)
    for case in cases:
        (run / "cases" / case.id).mkdir()
        (run / "cases" / case.id / "timeline.jsonl").write_bytes(random.randbytes(11_000_000))
    result = create_bundle(run)
    assert 22_000_000 < result.path.stat().st_size < 25_000_000
    assert read_zip(result.path)["left-out.txt"] == b"cases/s-m-single-3/timeline.jsonl\n"


def test_a_huge_report_loses_evidence_and_no_case(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "MAX_BUNDLE_BYTES", 400_000)
    evidence_list = (
        make_evidence(log_tail=random.randbytes(2000).hex(" ", 40)) for _ in range(150)
    )
    run = save_run(
        tmp_path / "run",
        *(make_hang(n + 1, evidence=evidence) for n, evidence in enumerate(evidence_list)),
    )
    result = create_bundle(run)
    assert result.path.stat().st_size < 400_000
    cases = json.loads(read_zip(result.path)["report.json"])["cases"]
    assert [bool(case.get("evidence")) for case in cases] == [True] * 50 + [False] * 100


def test_the_issue_body_keeps_its_sections_however_long_the_text(tmp_path):
    report = make_report_with_text("<é> " * 3_500)
    report.cases[0].why = report.cases[0].why[:1] * 12
    RunDirectory.create(tmp_path).save_report(report)
    body = create_bundle(tmp_path).issue_path.read_text()
    assert len(body.encode()) < 65_536
    assert "### Reproduction" in body
    assert body.endswith("</details>\n")


def test_only_an_earlier_bundle_is_replaced(tmp_path):
    RunDirectory.create(tmp_path).save_report(make_report(make_case()))
    assert create_bundle(tmp_path).path == create_bundle(tmp_path).path
    with zipfile.ZipFile(tmp_path / "mine.zip", "w") as archive:
        archive.writestr("thesis", "")
    with pytest.raises(InputError, match="not a bundle"):
        create_bundle(tmp_path, tmp_path / "mine.zip")
    with pytest.raises(InputError, match=r"must end in \.zip"):
        create_bundle(tmp_path, tmp_path / "report.json")
    with pytest.raises(InputError, match="cannot write"):
        create_bundle(tmp_path, tmp_path / "report.json" / "a.zip")
