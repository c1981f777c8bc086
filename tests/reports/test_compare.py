import random

import pytest
from support.cli import run_stallscope
from support.saved_runs import make_case, make_hang, make_minimal, make_report, save_run

from stallscope.reports.comparison.differences import compare_reports
from stallscope.reports.comparison.summary import compare_runs
from stallscope.reports.fingerprints import compute_fingerprint
from stallscope.reports.schema.report import Location


def summarize_comparison(old, new, **fields):
    comparison = compare_reports(make_report(*old, **fields), make_report(*new, **fields))
    parts = (
        "new_failures",
        "moved",
        "known",
        "fixed",
        "not_checked",
        "undecided",
        "missing",
        "gaps",
    )
    sections = {name for name in parts if getattr(comparison, name)}
    return comparison.exit_code, sections | ({"slower"} if comparison.times.slower else set())


def make_crash(tokens, summary, source):
    location = Location(summary=source, source=source)
    return make_case(tokens, verdict="crash", summary=summary, location=location)


def test_one_bug_has_one_fingerprint_and_others_have_their_own():
    groups = [
        [make_hang(4097), make_hang(9000, mode="chunked", scenario="other")],
        [make_hang(kernel="decode")],
        [make_hang(cause="admission_stall", location=None)],
        [
            make_crash(1, "ValueError: width 295 at 0x7f12 in /tmp/a1", "check (a/spec.py:60)"),
            make_crash(2, "ValueError: width 1,065 at 0xbeef in /tmp/b", "check (b/spec.py:71)"),
        ],
        [make_crash(1, "KeyError: 295", "check (a/spec.py:60)")],
        [
            make_hang(cause="host_spin", location=Location(summary="", source=frame))
            for frame in ("loop (a.py:1)", "callee (a.py:7)")
        ],
        [make_case(None, None, id="test_a", verdict="hang")],
        [make_case(None, None, id="test_b", verdict="hang")],
    ]
    fingerprints = [set(map(compute_fingerprint, cases)) for cases in groups]
    assert all(len(group) == 1 for group in fingerprints)
    assert len(set.union(*fingerprints)) == len(groups)


def test_fingerprints_do_not_change_between_versions():
    assert compute_fingerprint(make_hang(kernel="cpu_paged_attention")) == "947c05e6"


@pytest.mark.parametrize(
    ("old", "new", "code", "parts"),
    [
        ([make_case()], [make_case()], 0, set()),
        ([make_case(4097)], [make_hang()], 1, {"new_failures"}),
        ([make_hang()], [make_hang()], 0, {"known"}),
        ([make_hang()], [make_hang(location=None)], 0, {"known"}),
        ([make_hang()], [make_hang(), make_hang(7001)], 0, {"known"}),
        ([make_hang()], [make_hang(), make_hang(3001)], 0, {"known"}),
        (
            [make_hang()],
            [make_hang(), make_hang(7001, kernel="other")],
            1,
            {"known", "new_failures"},
        ),
        (
            [make_hang(), make_case(9000)],
            [make_hang(), make_hang(9000)],
            1,
            {"known", "new_failures"},
        ),
        ([make_hang()], [make_case(4097, verdict="crash")], 1, {"new_failures", "not_checked"}),
        ([make_hang()], [make_case(4097)], 0, {"fixed"}),
        (
            [make_case(), make_hang()],
            [make_case(), make_case(4097, verdict="skipped")],
            0,
            {"not_checked"},
        ),
        ([make_case(), make_hang()], [make_hang(4096), make_hang()], 1, {"moved", "known"}),
        ([make_hang(4096), make_hang()], [make_case(), make_hang()], 0, {"moved", "known"}),
        (
            [make_hang(minimal=make_minimal(3089))],
            [make_hang(minimal=make_minimal(3073))],
            1,
            {"moved", "known"},
        ),
        (
            [make_hang(minimal=make_minimal(3073))],
            [make_hang(minimal=make_minimal(3089))],
            0,
            {"moved", "known"},
        ),
        ([make_hang()], [make_hang(minimal=make_minimal(3089))], 0, {"known"}),
        ([make_hang(minimal=make_minimal(3089))], [make_hang()], 0, {"known"}),
        (
            [make_case(), make_case(1)],
            [make_case(), make_case(1, verdict="inconclusive")],
            3,
            {"undecided"},
        ),
        ([make_case()], [make_case(1)], 3, {"missing", "gaps"}),
        ([make_case(), make_case(9)], [make_case()], 3, {"missing"}),
        (
            [make_case(), make_case(9)],
            [make_case(), make_case(9, verdict="skipped")],
            3,
            {"undecided"},
        ),
    ],
)
def test_only_a_regression_exits_with_1(old, new, code, parts):
    assert summarize_comparison(old, new) == (code, parts)


def test_a_run_that_was_interrupted_does_not_compare_clean():
    assert (
        compare_reports(
            make_report(make_case(), make_case(1)), make_report(make_case(), planned=2)
        ).exit_code
        == 3
    )


@pytest.mark.parametrize(
    ("new", "device", "slower"),
    [
        (make_case(step=1.3), "cuda", True),
        (make_case(step=1.1), "cuda", False),
        (make_case(step=4, shared_gpu=True), "cuda", False),
        (make_case(step=1.8, cpu_wait_seconds=0), "cpu", False),
        (make_case(step=3, cpu_wait_seconds=0), "cpu", True),
        (make_case(step=9, cpu_wait_seconds=4), "cpu", False),
        (make_case(step=3), "cpu", False),
        (make_case(step=5), "cpu", True),
        (make_case(step=9, device="A100"), "cuda", False),
        (make_case(step=9, device=None), "cuda", False),
        (make_case(step=9, excused_seconds=3), "cpu", False),
        (make_case(seconds=90, phase_seconds={"step": 1, "compile": 89}), "cuda", False),
        (make_case(step=9, verdict="over_budget"), "cuda", True),
    ],
)
def test_what_counts_as_slower(new, device, slower):
    assert (
        "slower" in summarize_comparison([make_case(step=1)], [new], device=device)[1]
    ) == slower


def make_noisy_cases(seed, spread, factor=lambda tokens: 1, step=1):
    draw_factor = random.Random(seed).lognormvariate
    return [make_case(n, step=step * factor(n) * draw_factor(0, spread)) for n in range(1, 301)]


@pytest.mark.parametrize("spread", [0.02, 0.1, 0.3])
def test_noise_alone_compares_clean(spread):
    for seed in range(3):
        assert summarize_comparison(
            make_noisy_cases(seed, spread), make_noisy_cases(seed + 50, spread)
        ) == (0, set())


@pytest.mark.parametrize("slowed", [1, 100, 150, 200, 300])
def test_a_slowdown_shows_through_noise(slowed):
    new = make_noisy_cases(1, 0.05, lambda tokens: 2 if tokens <= slowed else 1)
    comparison = compare_reports(make_report(*make_noisy_cases(0, 0.05)), make_report(*new))
    assert 0.9 * slowed <= len(comparison.times.slower) <= slowed


def test_a_small_drift_of_the_whole_run_is_noise():
    assert summarize_comparison(
        make_noisy_cases(0, 0.04), make_noisy_cases(1, 0.04, step=1.12)
    ) == (0, set())


def test_gains_elsewhere_do_not_hide_a_slowdown():
    new = make_noisy_cases(
        1, 0.03, lambda tokens: 1.6 if tokens == 7 else 0.3 if tokens > 100 else 1
    )
    (slower,) = compare_reports(
        make_report(*make_noisy_cases(0, 0.03)), make_report(*new)
    ).times.slower
    assert slower.name == "s-m-single-7"


def test_many_short_cases_show_a_slowdown_together():
    old, new = make_noisy_cases(0, 0.05, step=0.01), make_noisy_cases(1, 0.05, step=0.02)
    (total,) = compare_reports(make_report(*old), make_report(*new)).times.slower
    assert total.name == "all 300 cases of s"


def test_the_command_says_what_changed(tmp_path):
    old = save_run(tmp_path / "old", make_case(4097), make_case(8192), versions={"driver": "570"})
    new = save_run(
        tmp_path / "new", make_hang(summary="<b>"), make_hang(8192), versions={"driver": "580"}
    )
    process = run_stallscope("compare", old, new)
    assert process.returncode == 1
    assert "hang (kernel_spin) in s-m-single-4097 and 1 more case: <b>\n" in process.stdout
    assert "driver: 570 to 580" in process.stdout
    assert r"1 more case: \<b\>" in run_stallscope("compare", old, new, "--markdown").stdout
    assert run_stallscope("compare", new, old).returncode == 0
    assert run_stallscope("compare", new).returncode == 2


def test_the_trend_shows_the_first_bad_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flaky, stable = make_hang(9, kernel="flaky"), make_case(1)
    runs = [
        ([stable, make_case(4097), flaky], "3.6"),
        ([stable, make_case(9)], "3.6"),
        ([stable, make_hang(), flaky], "3.7"),
        ([make_case(1, step=2), make_hang(), make_case(9)], "3.7"),
        ([make_case(1, step=2), make_hang(), make_case(9)], "3.7"),
    ]
    paths = [
        save_run(tmp_path / f"n{n}", *cases, versions={"triton": triton}, started=f"2026-01-0{n}")
        for n, (cases, triton) in enumerate(runs, 1)
    ]
    summary = compare_runs([path.relative_to(tmp_path) for path in paths])
    assert summary.comparison.exit_code == 0
    _, time_row, persistent_row, intermittent_row = summary.trend
    assert time_row == "|▅▅▅██| step time of 1 case: 1 s to 2 s; first slower run n4 (2026-01-04)"
    assert persistent_row.startswith("|. XXX| ")
    assert persistent_row.endswith(
        "first bad run n3 (2026-01-03), which changed triton: 3.6 to 3.7"
    )
    assert intermittent_row.startswith("|X.X..| ")
    assert "last recurred in n3" in intermittent_row
    assert intermittent_row.endswith("fixed in n4 (2026-01-04)")
