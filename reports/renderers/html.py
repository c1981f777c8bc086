"""report.html: one file, with no script and nothing to fetch."""

from functools import cache

import jinja2

from stallscope.reports.renderers import templating, views
from stallscope.reports.renderers.charts import build_timeline_chart
from stallscope.reports.schema.verdicts import FINDINGS, Verdict


def _get_css_class(verdict: Verdict) -> str:
    return (
        "finding"
        if verdict in FINDINGS
        else verdict
        if verdict in ("pass", "skipped")
        else "undecided"
    )


@cache
def _get_jinja_environment() -> jinja2.Environment:
    environment = templating.create_jinja_environment(autoescape=True)
    environment.filters["css_class"] = _get_css_class
    environment.globals["build_timeline_chart"] = build_timeline_chart
    return environment


def render_html(overview: views.Overview) -> str:
    return (
        _get_jinja_environment()
        .get_template("report.html.j2")
        .render(
            vars(overview),
            anchors={case.id: f"case-{index}" for index, case in enumerate(overview.detailed)},
            grids_by_title={grid.title: grid for grid in overview.grids},
            ungridded_cases=[
                case for case in overview.report.cases if not views.get_grid_title(case)
            ],
        )
    )
