import json
import os

import pytest
from support.cli import read_report, run_stallscope
from support.saved_runs import make_case, save_run

from stallscope.reports.merge import merge_runs
from stallscope.scenarios.errors import InputError

PLAN = {
    "target": {"device": "cpu"},
    "notes": [],
    "scenarios": {"s": {"settings": {}, "command": ""}},
}


def save_shard(parent, index, count=3, name=None, **fields):
    case = make_case(index)
    defaults = {"shard": (index, count), "plan_id": "p"}
    path = save_run(parent / (name or f"shard{index}"), case, **defaults | fields)
    (path / "plan.json").write_text(json.dumps(PLAN | {"cases": [["s", "single", index]]}))
    (path / "cases" / case.id / "trials").mkdir(parents=True)
    (path / "cases" / case.id / "trials" / "timeline.jsonl").write_text(str(index))
    return path


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_real_shards_merge_into_a_run_that_every_command_opens(tmp_path):
    shards, out = [tmp_path / "1", tmp_path / "2"], tmp_path / "all"
    for path in shards:
        run_stallscope("run", "swa-admission", "--shard", f"{path.name}/2", "--out", path)
    before = [read_files(path) for path in shards]
    assert run_stallscope("merge", *shards, "--out", out).returncode == 1
    merged = read_report(out)
    assert sorted(case["verdict"] for case in merged["cases"]) == ["hang", "pass"]
    assert (merged["state"], merged["planned"], merged["shard"]) == ("finished", 2, None)
    assert "Replayed 2 timelines: none differ." in run_stallscope("report", out).stdout
    run_stallscope("shrink", out, "--budget", 1)
    assert any(case["minimal"] for case in read_report(out)["cases"])
    assert run_stallscope("bundle", out).returncode == 0
    assert [read_files(path) for path in shards] == before


@pytest.mark.parametrize("can_link", [True, False])
def test_cases_plans_and_evidence_are_merged(tmp_path, monkeypatch, can_link):
    def fail_to_link(*_):
        raise OSError("another file system")

    if not can_link:
        monkeypatch.setattr(os, "link", fail_to_link)
    paths = [
        save_shard(tmp_path, 3),
        save_shard(tmp_path, 1),
        save_shard(tmp_path, 2, versions={"torch": "3"}),
    ]
    directory, report = merge_runs(paths, tmp_path / "out")
    assert directory.read_report() == report
    assert ([case.tokens for case in report.cases], report.exit_code) == ([1, 2, 3], 0)
    assert report.notes == ["Shard 2/3 differs from the first: torch: 2.11 to 3."]
    assert json.loads((directory.path / "plan.json").read_bytes())["cases"] == [
        ["s", "single", tokens] for tokens in (1, 2, 3)
    ]
    assert sorted(read_files(directory.path / "cases").values()) == [b"1", b"2", b"3"]


def test_a_missing_or_unfinished_shard_is_named_and_never_exits_with_0(tmp_path):
    process = run_stallscope(
        "merge", save_shard(tmp_path, 1), save_shard(tmp_path, 3), "--out", tmp_path / "out"
    )
    assert process.returncode == 3
    assert "Missing shards: 2/3." in process.stdout
    assert run_stallscope("report", tmp_path / "out").returncode == 3
    interrupted = save_shard(tmp_path, 2, planned=5, state="interrupted")
    _, report = merge_runs(
        [tmp_path / "shard1", interrupted, tmp_path / "shard3"], tmp_path / "again"
    )
    assert (report.exit_code, report.notes) == (
        3,
        ["Shard 2/3 did not finish: it has 1 of 5 cases."],
    )


@pytest.mark.parametrize(
    ("index", "fields", "message"),
    [
        (1, {}, "shard 1/3 is duplicated: it is in .*shard1 and in .*other"),
        (1, {"shard": (2, 3)}, "case s-m-single-1 is duplicated"),
        (2, {"plan_id": "q"}, "planned differently"),
        (2, {"count": 4}, "planned differently"),
        (2, {"shard": None}, "not a shard"),
        (2, {"count": 10**12}, "damaged"),
    ],
)
def test_shards_of_different_runs_are_refused(tmp_path, index, fields, message):
    paths = [save_shard(tmp_path, 1), save_shard(tmp_path, index, name="other", **fields)]
    with pytest.raises(InputError, match=message):
        merge_runs(paths, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_shard_is_not_overwritten_and_a_damaged_plan_is_named(tmp_path):
    path = save_shard(tmp_path, 1)
    with pytest.raises(InputError, match="never overwritten"):
        merge_runs([path], path)
    (path / "plan.json").write_text("[]")
    with pytest.raises(InputError, match=r"plan\.json is damaged"):
        merge_runs([path], tmp_path / "out")
