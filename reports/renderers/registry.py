"""The files that are rendered from report.json alone."""

from collections.abc import Callable

from stallscope.reports.renderers import views
from stallscope.reports.renderers.html import render_html
from stallscope.reports.renderers.junit import render_junit
from stallscope.reports.renderers.markdown import render_markdown, render_summary
from stallscope.reports.schema.report import Report
from stallscope.reports.store import paths

RENDERERS: dict[str, Callable[[views.Overview], str]] = {
    paths.MARKDOWN_FILE: render_markdown,
    "report.html": render_html,
    "summary.md": render_summary,
    "junit.xml": render_junit,
}


def render_all(report: Report) -> dict[str, str]:
    """Returns each file's text by its name."""
    overview = views.build_overview(report)
    return {name: render(overview) for name, render in RENDERERS.items()}
