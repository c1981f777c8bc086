from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from support.saved_runs import (
    HOSTILE,
    make_case,
    make_evidence,
    make_hang,
    make_report,
    make_report_with_text,
)

from stallscope.reports.renderers import markdown, views
from stallscope.reports.renderers.charts import LEFT, RIGHT, build_timeline_chart
from stallscope.reports.renderers.issue import Reproduction, render_issue_body
from stallscope.reports.renderers.registry import render_all
from stallscope.reports.schema.evidence import Evidence, Point, ThreadWait

GITHUB = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def list_markup_tokens(page):
    return [
        token.type for block in GITHUB.parse(page) for token in (block, *(block.children or []))
    ]


def render_pages(report):
    body = render_issue_body(views.build_overview(report), [Reproduction(report.cases[0])])
    return render_all(report) | {"issue.md": body}


@pytest.mark.parametrize("name", ["report.md", "summary.md", "issue.md"])
def test_users_text_adds_no_markup(name):
    plain, hostile = (
        render_pages(make_report_with_text(text))[name] for text in ("plain", HOSTILE)
    )
    assert list_markup_tokens(hostile) == list_markup_tokens(plain)


@pytest.mark.parametrize("text", [HOSTILE, "1. first", "- a", "---", "=", "> q", "a_b _c_ 2*3*4"])
def test_escaped_text_reads_as_it_was_written(text):
    paragraph, inline, _ = GITHUB.parse(markdown.escape_text(text))
    assert paragraph.type == "paragraph_open"
    assert [child.type for child in inline.children] == ["text"]
    assert inline.children[0].content.replace("\u200b", "") == " ".join(text.split())


def test_a_pool_of_idle_threads_takes_one_line_and_hides_no_other():
    waits = [
        ThreadWait(pid=1, thread_id=number, name="pool", state="sleeping", wait=wait)
        for number, wait in enumerate(["ep_poll"] * 100 + ["pipe_write"])
    ]
    hang = make_hang().model_copy(update={"evidence": Evidence(waits=waits)})
    page = render_all(make_report(hang))["report.md"]
    assert page.count("ep_poll") == page.count("pipe_write") == 1
    assert "| 0 and 99 more |" in page


def test_nobody_is_mentioned_and_no_issue_is_linked():
    html = GITHUB.render(markdown.escape_text("@you, #12"))
    assert "@you" not in html
    assert "#12" not in html


def test_a_page_is_never_truncated_inside_a_fence():
    page = "a\n\n" + markdown.fence_code("```\n<b>é\n" * 20) + "\n\nb\n" * 50
    for max_bytes in range(40, len(page), 7):
        truncated = markdown.truncate_page(page, max_bytes)
        assert len(truncated.encode()) <= max_bytes
        assert GITHUB.render(truncated).endswith("<p>The rest is in report.html.</p>\n")


def test_summary_has_one_entry_for_a_bug_and_fits_a_ci_step():
    one_bug = render_all(make_report(*map(make_hang, range(5000, 5300))))["summary.md"]
    assert one_bug.count("**hang (kernel_spin)**") == 1
    assert "in s-m-single-5000 and 299 more cases" in one_bug
    many = make_report(*(make_hang(n, kernel=f"k{n}" + "é" * 3000) for n in range(1, 80)))
    assert len(render_all(many)["summary.md"].encode()) <= markdown.SUMMARY_BYTES


def test_a_common_failure_does_not_displace_a_rare_one():
    rare = make_hang(9000, kernel="rare", evidence=make_evidence("only_here"))
    rendered = render_all(make_report(*map(make_hang, range(5000, 5100)), rare))
    assert "only_here (a.py:1)" in rendered["report.md"]
    assert "only_here (a.py:1)" in rendered["report.html"]


def test_junit_gives_each_verdict_its_element_and_counts_them():
    verdicts = ["pass", "crash", "mismatch", "rejected", "over_budget", "inconclusive", "skipped"]
    report = make_report(
        make_hang(), *(make_case(n + 1, verdict=verdict) for n, verdict in enumerate(verdicts))
    )
    root = ElementTree.fromstring(render_all(report)["junit.xml"].encode())
    tags = [[child.tag for child in element] for element in root.iter("testcase")]
    assert tags == [["failure"], [], *[["failure"]] * 3, ["error"], ["error"], ["skipped"]]
    counts = {"tests": "8", "failures": "4", "errors": "2"}
    assert root[0].attrib.items() >= (counts | {"skipped": "1"}).items()
    # Jenkins's schema allows no other attribute here.
    assert root.attrib == counts | {"name": "stallscope", "time": "0.000"}
    failure = root.find(".//failure")
    assert failure.get("type") == "kernel_spin"
    assert failure.get("message") == "hang (kernel_spin): The kernel attend never finishes."
    assert failure.text.startswith(failure.get("message"))
    assert failure.text.endswith(report.cases[0].rerun)


def test_junit_keeps_text_as_text():
    xml = render_all(make_report_with_text(HOSTILE + "\x00\x1b[31m\ufffe"))["junit.xml"]
    first = ElementTree.fromstring(xml.encode()).find(".//testcase")
    assert first.get("name") == HOSTILE
    assert HOSTILE in first[0].text


@pytest.mark.parametrize("fields", [{"planned": 2}, {"state": "running"}, {"missing_shards": [2]}])
def test_junit_of_a_run_that_was_interrupted_has_an_error(fields):
    root = ElementTree.fromstring(
        render_all(make_report(make_case(), **fields))["junit.xml"].encode()
    )
    assert root.get("errors") == "1"


def test_a_missing_reading_is_a_gap_and_a_short_stall_stays_visible():
    readings = [50, 50, None, 50, 50]
    series = [
        Point(seconds=n * 21600, progress=float("inf"), cpu_percent=value)
        for n, value in enumerate(readings)
    ]
    chart = build_timeline_chart(
        make_hang(evidence=make_evidence(series=series, last_progress_at=86399))
    )
    progress, gpu, cpu = chart.lanes
    assert progress.paths == gpu.paths == {}
    assert cpu.paths["cpu_percent"].count("M") == 2
    assert LEFT < chart.stall_x <= RIGHT - 4
    assert chart.ticks[-1][1] == "20 h"


def test_slow_work_is_not_drawn_as_a_stall():
    assert (
        build_timeline_chart(make_case(verdict="over_budget", evidence=make_evidence())).stall_x
        is None
    )


def test_a_run_with_no_cases_does_not_claim_that_nothing_was_found():
    for name, page in render_all(make_report(planned=3, state="running")).items():
        assert "3 not run" in page, name
        assert "Nothing was found" not in page, name
