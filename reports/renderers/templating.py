"""The Jinja settings that the Markdown and the HTML templates share."""

from collections.abc import Callable

import jinja2

from stallscope.reports.fingerprints import compute_fingerprint
from stallscope.reports.renderers import environment, stacks, views


def create_jinja_environment(
    autoescape: bool = False, finalize: Callable[[object], str] | None = None
) -> jinja2.Environment:
    """Templates compile on first use, so a run without a failure compiles none of a case's."""
    jinja = jinja2.Environment(
        loader=jinja2.PackageLoader("stallscope.reports"),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
        auto_reload=False,
        autoescape=autoescape,
        finalize=finalize,
    )
    jinja.filters |= {
        "format_number": "{:,}".format,
        "format_count": views.format_count,
        "truncate_middle": views.truncate_middle,
        "fingerprint": compute_fingerprint,
    }
    jinja.globals |= {
        "views": views,
        "group_stacks": stacks.group_stacks,
        "group_waits": stacks.group_waits,
        "list_environment_rows": environment.list_environment_rows,
        "format_server_settings": environment.format_server_settings,
    }
    return jinja
