"""Rendering, bundling and comparing runs against a server, including monitor and fuzz runs."""

import itertools
import random
import zipfile

import pytest
from support.saved_runs import (
    make_case,
    make_hang,
    make_report,
    make_server,
    make_server_evidence,
    save_run,
)

from stallscope.harness import bundle, compare, open_run
from stallscope.reports.comparison.differences import compare_reports
from stallscope.reports.environment import describe_environment
from stallscope.reports.fingerprints import compute_fingerprint
from stallscope.reports.renderers.charts import LEFT, RIGHT, build_timeline_chart
from stallscope.reports.renderers.issue import Reproduction
from stallscope.reports.renderers.registry import render_all
from stallscope.reports.renderers.stacks import group_stacks
from stallscope.reports.schema.errors import ErrorDetail
from stallscope.reports.schema.report import CaseIdentity, CaseResult
from stallscope.reports.schema.requests import Latency, RequestSpan
from stallscope.reports.store.writer import ReportWriter


def make_stall(**fields):
    defaults = {"cause": "admission_stall", "location": None, "evidence": make_server_evidence()}
    return make_hang(**defaults | fields)


def make_timed_cases(first_token_seconds=0.2, decode_rate=100, spread=0, seed=0, count=8):
    draw_factor = random.Random(seed).lognormvariate
    return [
        make_case(
            tokens,
            device=None,
            latency=Latency(
                first_token_seconds=first_token_seconds * draw_factor(0, spread),
                decode_tokens_per_second=decode_rate * draw_factor(0, spread),
                decode_tokens=64,
            ),
        )
        for tokens in range(1, count + 1)
    ]


def save_discovered_run(path, origin, *causes):
    environment = describe_environment("server", server=make_server())
    with ReportWriter.create(path, f"stallscope {origin}", environment, origin=origin) as writer:
        for number, cause in enumerate(causes):
            identity = CaseIdentity(id=f"{origin}-{number}", scenario=f"s{number}", rerun="rerun")
            evidence = make_server_evidence(start=86_000)
            writer.save_result(
                identity,
                CaseResult(verdict="hang", cause=cause, summary="Stuck.", evidence=evidence),
            )
    return path


def test_the_issue_body_has_what_a_maintainer_needs(tmp_path):
    body = bundle(save_run(tmp_path, make_stall(), server=make_server())).issue_path.read_text()
    summary, _, evidence = body.partition("<details><summary>Evidence")
    assert "Start the server:\n\n```\nvllm serve org/m --max-num-batched-tokens 8192" in summary
    for row in ["model_type | gemma4", "num_hidden_layers | 60", "vllm | 0.20.0", "9.10.2.21"]:
        assert row in summary
    assert "| python | 3.12.3 |" in summary
    assert "num_gpu_blocks: 2049" in summary
    assert "| sliding | 2,049 | 2,048 | 2,560 |" in summary
    assert "| 1 | 3 | 40 | 59 |  | behind |" in evidence
    assert "40,960 prompt tokens, 512 shared with request 0, waiting | stuck |" in evidence
    assert "Engine: wait of process 2" in evidence
    assert "wait of process 1" not in evidence and "also has 3 idle stacks." in evidence
    assert "| seconds | progress | running | waiting | KV % |" in evidence


@pytest.mark.parametrize(
    ("fields", "port"),
    [({"command": "serve --port=9001"}, 9001), ({"name": "SGLang"}, 30000), ({}, 8000)],
)
def test_the_reproducer_is_given_the_servers_port(fields, port):
    environment = make_report(server=make_server(**fields)).environment
    command = Reproduction(make_stall(), "reproduce.py").format_command(environment)
    assert command == f"python3 reproduce.py http://localhost:{port}"


def test_server_settings_are_redacted_at_every_depth():
    settings = {
        "api_key": ["Zq8a"],
        "a": {"hf_token": "Zq8b", "host": "rack-7.lab"},
        "chat_template": "Zq8c",
    }
    server = make_server(settings=settings | {"eos_token_id": 2}, model={"path": "/home/ann/m"})
    assert "Zq8" not in server.model_dump_json()
    assert (server.settings["a"]["host"], server.settings["eos_token_id"]) == ("[host]", 2)
    assert server.model == {"path": "~/m"}


def test_the_engines_stack_is_first_and_idle_threads_are_last():
    groups = [(group.frames[0].function, group.is_idle) for group in group_stacks(make_stall())]
    assert groups == [("schedule", False), ("poll", True), ("select", True), ("_worker", True)]


def test_an_incidents_chart_spans_its_own_minutes():
    chart = build_timeline_chart(make_stall(evidence=make_server_evidence(start=86_000)))
    assert [lane.name for lane in chart.lanes][:3] == ["Tokens done", "Running", "KV cache"]
    assert chart.stall_x == pytest.approx(LEFT + 0.6 * (RIGHT - LEFT), abs=0.1)
    finished, _, stuck = chart.request_bars
    assert [segment.phase for segment in finished.segments] == ["queued", "prefill", "decode"]
    (segment,) = stuck.segments
    assert (segment.phase, segment.x + segment.width) == ("queued", pytest.approx(RIGHT))


def test_requests_that_ended_before_the_timeline_are_not_drawn():
    evidence = make_server_evidence(start=86_000)
    evidence.requests += [
        RequestSpan(index=9, prompt_tokens=8, state="finished", start_seconds=1, end_seconds=2)
    ]
    bars = build_timeline_chart(make_stall(evidence=evidence)).request_bars
    assert len(bars) == 3 and 9 not in [bar.request.index for bar in bars]


def test_a_stuck_request_is_drawn_among_thousands():
    evidence = make_server_evidence()
    evidence.requests += [
        RequestSpan(index=index, prompt_tokens=8, state="running", start_seconds=0)
        for index in range(4, 4000)
    ]
    html = render_all(make_report(make_stall(evidence=evidence)))["report.html"]
    assert (html.count('class="request is-stuck"'), html.count('<g class="request')) == (1, 32)
    assert "32 of 3,999 shown" in html


@pytest.mark.parametrize("name", ["report.md", "summary.md", "report.html"])
def test_suspicions_and_timeouts_are_worded_as_such(name):
    def render(**fields):
        return render_all(make_report(make_stall(**fields)))[name]

    assert "hang (admission_stall), by timeout" in render(by_timeout=True)
    assert "suspected stall" in render(verdict="inconclusive", provisional=True)
    assert "by timeout" not in render()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"first_token_seconds": 2}, "time to first token 0.2 s to 2 s (10.00x)"),
        ({"decode_rate": 10}, "decode rate 100.0 to 10.0 tokens/s (10.00x)"),
        ({"first_token_seconds": 0.5}, "all 8 cases of s: time to first token 1.6 s to 4 s"),
    ],
)
def test_a_slower_server_is_a_regression_and_its_changes_are_named(tmp_path, changes, expected):
    new_server = make_server(
        command="vllm serve org/m --max-num-batched-tokens=64", versions={"vllm": "0.36.0"}
    )
    old = save_run(tmp_path / "old", *make_timed_cases(), server=make_server(), device=None)
    new = save_run(tmp_path / "new", *make_timed_cases(**changes), server=new_server, device=None)
    summary = compare(old, new)
    assert summary.exit_code == 1
    assert expected in summary.render_text()
    assert summary.comparison.environment[:3] == [
        "--max-num-batched-tokens: 8192 to 64",
        "--enforce-eager: set to none",
        "vllm: 0.20.0 to 0.36.0",
    ]


@pytest.mark.parametrize(("first_token_seconds", "exit_code"), [(1.2, 0), (4, 1)])
def test_a_busy_machine_excuses_only_the_time_spent_waiting(first_token_seconds, exit_code):
    (case,) = make_timed_cases(first_token_seconds, count=1)
    case.excused_seconds = case.seconds / 2
    old = make_report(*make_timed_cases(count=1), server=make_server())
    assert compare_reports(old, make_report(case, server=make_server())).exit_code == exit_code


@pytest.mark.parametrize(("device", "spread"), [("cuda", 0.05), (None, 0.3)])
def test_an_unchanged_server_compares_clean(device, spread):
    reports = [
        make_report(
            *make_timed_cases(spread=spread, seed=seed), server=make_server(), device=device
        )
        for seed in range(11)
    ]
    assert [compare_reports(*pair).exit_code for pair in itertools.pairwise(reports)] == [0] * 10


@pytest.mark.parametrize(
    ("new_server", "new_cases", "conclusion"),
    [
        (make_server(), make_timed_cases(), "No regression"),
        (
            make_server(name="SGLang"),
            make_timed_cases(9),
            "No new failure, and no times were compared",
        ),
        (
            make_server(),
            [make_case(1, device=None, shared_gpu=True), *make_timed_cases()[1:]],
            "No new failure, but the times of 1 case were not compared",
        ),
        (
            make_server(),
            make_timed_cases(count=7),
            "Undecided, as the new run could hide a regression",
        ),
    ],
)
def test_no_regression_is_claimed_only_if_all_was_compared(
    tmp_path, new_server, new_cases, conclusion
):
    old = save_run(tmp_path / "old", *make_timed_cases(), server=make_server())
    new = save_run(tmp_path / "new", *new_cases, server=new_server)
    assert compare(old, new).headline.startswith(f"{conclusion}: ")


@pytest.mark.parametrize("origin", ["monitor", "fuzz"])
def test_discovered_failures_compare_by_fingerprint_and_bundle(tmp_path, origin):
    empty = save_discovered_run(tmp_path / "empty", origin)
    old = save_discovered_run(tmp_path / "old", origin, "admission_stall")
    new = save_discovered_run(tmp_path / "new", origin, "kernel_spin", "admission_stall")
    comparison = compare(old, new).comparison
    assert [problem.representative.cause for problem in comparison.known] == ["admission_stall"]
    assert [problem.representative.cause for problem in comparison.new_failures] == ["kernel_spin"]
    assert [compare(*pair).exit_code for pair in [(new, old), (old, empty), (empty, old)]] == [
        0,
        0,
        1,
    ]
    assert open_run(empty).report.exit_code == 0
    with zipfile.ZipFile(bundle(new).path) as archive:
        assert f"cases/{origin}-1/case.json" in archive.namelist()
        assert "Start the server" in archive.read("issue.md").decode()


def test_deleting_a_case_removes_its_files_and_keeps_the_run_complete(tmp_path):
    with ReportWriter.create(
        tmp_path, "", describe_environment("server"), origin="monitor"
    ) as writer:
        for case_id in "ab":
            writer.save_case(make_stall(id=case_id))
        writer.delete_cases("a")
    assert [path.name for path in (tmp_path / "cases").iterdir()] == ["b"]
    assert open_run(tmp_path).report.verdict_summary == "1 hang"


@pytest.mark.parametrize(
    ("released_summary", "error"),
    [
        ("The server was killed by SIGSEGV in mid-request.", {"kind": "exit", "code": "-11"}),
        ("It exited with code 7.", {"kind": "exit", "code": "7"}),
        (
            "The request failed with HTTP 500 (it said: bad 12).",
            {"kind": "http", "code": "500", "message": "bad 7"},
        ),
        (
            "The server sent an error inside a 200 stream: dead",
            {"kind": "stream", "message": "dead"},
        ),
        ("The connection broke (reset), and the server is gone.", {"kind": "disconnect"}),
        ("KeyError: 'q'", {"kind": "exception", "code": "KeyError", "message": "'q'"}),
    ],
)
def test_a_fingerprint_follows_the_error_and_not_the_summary(released_summary, error):
    released = make_case(verdict="crash", summary=released_summary)
    reworded = make_case(verdict="crash", summary="Reworded.", error=ErrorDetail(**error))
    other = make_case(
        verdict="crash", summary=released_summary, error=ErrorDetail(**error | {"code": "1"})
    )
    assert (
        compute_fingerprint(released) == compute_fingerprint(reworded) != compute_fingerprint(other)
    )


def test_starvation_is_not_drawn_as_a_stall_of_the_whole_engine():
    assert build_timeline_chart(make_stall(cause="starvation")).stall_x is None
