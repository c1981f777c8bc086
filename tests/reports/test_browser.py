import os
import shutil

import pytest
from support.saved_runs import (
    HOSTILE,
    make_case,
    make_evidence,
    make_hang,
    make_minimal,
    make_report,
    make_report_with_text,
)

from stallscope.reports.renderers.registry import render_all

_FLAGS = ["--disable-gpu", "--disable-quic"]


def skip_or_fail(reason):
    (pytest.fail if os.environ.get("STALLSCOPE_REQUIRE_ALL") == "1" else pytest.skip)(reason)


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        skip_or_fail("needs chromium on PATH")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        skip_or_fail("needs playwright")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_FLAGS)


@pytest.fixture
def open_report(browser, tmp_path):
    """Opens a report, which must fetch nothing and raise nothing."""
    page, unexpected_events = browser.new_page(viewport={"width": 1280, "height": 800}), []
    path = tmp_path / "report.html"
    page.on(
        "request",
        lambda request: request.url == path.as_uri() or unexpected_events.append(request.url),
    )
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda message: unexpected_events.append(message))

    def load_page(report):
        path.write_text(render_all(report)["report.html"], encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield load_page
    page.close()
    assert unexpected_events == []


def test_the_first_screen_shows_verdict_location_and_boundary(open_report):
    failed = make_hang(
        evidence=make_evidence(), minimal=make_minimal(4097), why=["One program is open."]
    )
    page = open_report(make_report(make_case(4096), make_case(4097, "incremental"), failed))
    assert page.locator("h1").inner_text() == "The kernel attend never finishes."
    selectors = ["h1", "text=query row 4097", "text=Passes at 4,096 tokens, fails at 4,097", "svg"]
    for selector in [*selectors, ".grid .current", ".tiles .stuck", ".path"]:
        box = page.locator(selector).first.bounding_box()
        assert box["height"] > 0 and box["y"] + box["height"] <= 800, selector
    cells = page.locator("article .grid td").all_inner_texts()
    assert cells == ["pass", "", "hang", "pass"]
    tiles = page.locator(".tiles i").evaluate_all("all => all.map(tile => tile.className)")
    assert tiles == ["done"] * 5 + ["stuck", "", ""]


def test_the_curves_share_one_axis_and_the_stall_starts_where_progress_ends(open_report):
    page = open_report(make_report(make_hang(evidence=make_evidence())))
    selectors = ("path.progress", "path.gpu_percent", "path.cpu_percent", "rect.stall")
    *curves, stall = (
        page.locator(selector).evaluate("shape => [shape.getBBox().x, shape.getBBox().width]")
        for selector in selectors
    )
    assert curves[0] == curves[1] == curves[2]
    left, width = curves[0]
    assert stall == pytest.approx([left + 0.6 * width, 0.4 * width], abs=0.5)


def test_equal_stacks_are_shown_once(open_report):
    stacks = open_report(make_report(make_hang(evidence=make_evidence()))).locator(".stack")
    assert stacks.count() == 1
    assert "wait of process 1; wait of process 2" in stacks.inner_text()


def test_a_cell_leads_to_its_case_even_when_collapsed(open_report):
    page = open_report(make_report(make_hang(4097), make_hang(8192)))
    collapsed = page.locator("details.card .command")
    assert not collapsed.is_visible()
    page.locator("article .grid a").click()
    collapsed.wait_for(state="visible")
    assert "--tokens 8192" in collapsed.inner_text()


def test_users_text_adds_no_element(open_report):
    elements = (
        "() => [...document.querySelectorAll('*')].map(e => [e.tagName, e.attributes.length])"
    )
    plain = open_report(make_report_with_text("plain")).evaluate(elements)
    page = open_report(make_report_with_text(HOSTILE))
    assert page.evaluate(elements) == plain
    assert page.locator(".command").first.text_content() == HOSTILE


@pytest.mark.parametrize("width", [390, 1280])
def test_long_words_do_not_widen_the_page(open_report, width):
    page = open_report(make_report_with_text("W" * 600))
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= width
