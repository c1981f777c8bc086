import pytest
from support.cli import read_report, run_stallscope

from stallscope.harness import api
from stallscope.harness.runner.sharding import group_by_length, predict_seconds, select_shard
from stallscope.reports.store.plan import Plan, PlannedCase
from stallscope.reports.store.run_directory import RunDirectory
from stallscope.scenarios.cases import expand_scenario
from stallscope.scenarios.catalog import expand_suite
from stallscope.scenarios.loader import load_scenario


def plan_cases(source, **overrides):
    cases = [
        case
        for part in expand_suite(source)
        for case in expand_scenario(load_scenario(part, overrides).on_gpu)
    ]
    return [PlannedCase(case=case, command="") for case in cases]


def predict_total_seconds(cases):
    return sum(predict_seconds(group, on_cpu=False) for group in group_by_length(cases))


@pytest.mark.parametrize("count", [1, 2, 3, 8, 200])
def test_each_length_is_in_one_shard_with_all_its_modes(count):
    cases = plan_cases("nightly")
    shards = [select_shard(cases, number, count, on_cpu=False) for number in range(1, count + 1)]
    ids = [planned.case.id for shard in shards for planned in shard]
    assert sorted(ids) == sorted(planned.case.id for planned in cases)
    assert sum(len(group_by_length(shard)) for shard in shards) == len(group_by_length(cases))


def test_shards_are_even_in_cost_and_not_in_count():
    cases = plan_cases("default", tokens=["256K", *range(40_000, 100_000, 5000)])
    first, second = (select_shard(cases, number, 2, on_cpu=False) for number in (1, 2))
    assert predict_total_seconds(first) == pytest.approx(predict_total_seconds(second), rel=0.1)
    assert len(second) > 2 * len(first)


@pytest.mark.usefixtures("shared_cpu_target")
def test_shards_name_their_plan(tmp_path):
    def run_shard(name, tokens, shard):
        run = api.run(model="tiny", tokens=tokens, device="cpu", shard=shard, out=tmp_path / name)
        return run.report.exit_code, read_report(tmp_path / name)

    (_, one), (code, two) = run_shard("one", "17,33,65", "1/2"), run_shard("two", "17,33,65", "2/2")
    assert (code, one["shard"], two["shard"]) == (0, [1, 2], [2, 2])
    assert one["planned"] + two["planned"] == 12
    assert [c.case.id for c in Plan.load(RunDirectory(tmp_path / "two")).planned_cases] == [
        c["id"] for c in two["cases"]
    ]
    code, empty = run_shard("empty", "17", "2/2")
    assert (code, empty["planned"]) == (3, 0)
    assert one["plan_id"] == two["plan_id"] != empty["plan_id"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shard 0/2", "I goes from 1 to N"),
        ("--shard 3/2", "I goes from 1 to N"),
        ("--shard half", "is not of the form I/N"),
        ("--budget 0", "not a number of seconds above 0"),
        ("--stall-after 0", "--stall-after: '0' is not a number of seconds"),
        ("--case-budget soon", "or a duration such as 10m"),
        ("--concurrency 0", "concurrency"),
        ("--budget nan", "not a number of seconds above 0"),
        ("--device cpu,cuda:0", "is not a list such as"),
        ("--device cuda:0,cuda:0", "listed twice"),
        ("--device cuda:998,cuda:999", "there is no cuda:998"),
        ("--ray local", "is not HOST:PORT"),
        ("--ray local --shrink", "does not go with --ray"),
        ("--ray local --device cuda:1", "Ray picks the GPUs"),
        ("--resume .", "not a run directory"),
    ],
)
def test_bad_options_leave_no_directory(tmp_path, arguments, message):
    process = run_stallscope("run", *arguments.split(), cwd=tmp_path)
    assert (process.returncode, list(tmp_path.iterdir())) == (2, [])
    assert message in process.stderr
