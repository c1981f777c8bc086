"""report.md and summary.md, and the escaping that keeps users' text as text."""

import re
import textwrap
from functools import cache

import jinja2

from stallscope.reports.renderers import templating, views

# GitHub takes 1 MiB for a step's summary, and 65,536 characters for a comment.
SUMMARY_BYTES = 60_000
_MAX_LINE_LENGTH = 2000
_MAX_BLOCK_LENGTH = 12_000
# An underscore inside a word is not emphasis, and escaping it would obscure `kernel_spin`.
_SYNTAX = re.compile(r"[\\`*\[\]<>|~&$#@!]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|:(?=//)|(?<=www)\.")
_LIST_NUMBER = re.compile(r"^(\d{1,9})([.)] )")
# GitHub finds mentions and issue numbers after it has undone escapes.
_REFERENCE = re.compile(r"@(?=\w)|#(?=\d)")
_FENCE = re.compile("`{3,}")


class Markdown(str):
    """Text that is already Markdown. Everything else is escaped when it is rendered."""


def escape_text(value: object) -> Markdown:
    if isinstance(value, Markdown):
        return value
    line = views.truncate_middle(" ".join(str(value).split()), _MAX_LINE_LENGTH)
    escaped = _LIST_NUMBER.sub(r"\1\\\2", _SYNTAX.sub(r"\\\g<0>", line))
    return Markdown(_REFERENCE.sub(r"\g<0>&#8203;", escaped))


def fence_code(text: str) -> Markdown:
    text = views.truncate_middle(text, _MAX_BLOCK_LENGTH)
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    return Markdown(f"{fence}\n{text.rstrip()}\n{fence}")


def truncate_page(page: str, max_bytes: int) -> str:
    """Truncates a page at a line boundary, and never inside a fenced block."""
    if len(page.encode()) <= max_bytes:
        return page
    footer = "\nThe rest is in report.html.\n"
    lines = page.encode()[: max_bytes - len(footer)].decode(errors="ignore").split("\n")[:-1]
    line_count, fence = 0, None
    for count, line in enumerate(lines, 1):
        if line == fence:
            fence = None
        elif not fence and _FENCE.fullmatch(line):
            fence = line
        line_count = line_count if fence else count
    return "\n".join([*lines[:line_count], footer])


@cache
def _get_jinja_environment() -> jinja2.Environment:
    environment = templating.create_jinja_environment(finalize=escape_text)
    environment.filters |= {"fence_code": fence_code, "wrap_lines": textwrap.wrap}
    return environment


def render_template(name: str, **values: object) -> str:
    return _get_jinja_environment().get_template(f"{name}.md.j2").render(values)


def render_markdown(overview: views.Overview) -> str:
    return render_template("report", **vars(overview))


def render_summary(overview: views.Overview) -> str:
    return truncate_page(render_template("summary", **vars(overview)), SUMMARY_BYTES)
