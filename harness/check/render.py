"""Formats a check report as plain text, or as JSON."""

import json
import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

from stallscope.harness.check.results import CheckReport, LayerShape

_LINE_WIDTH = 100


def format_json(report: CheckReport) -> str:
    document = asdict(report)
    for layer in document["layers"]:
        for key in ("v_head_dim", "chunk"):
            if layer[key] is None:
                del layer[key]
    return json.dumps(document, indent=2)


def format_text(report: CheckReport) -> str:
    return "\n".join(_generate_lines(report))


def _generate_lines(report: CheckReport) -> Iterator[str]:
    yield _wrap_text(
        f"{report.model} on {report.engine}: maximum length {report.max_length:,} "
        f"({report.max_length_source})",
        "",
    )
    for shape, count in Counter(report.layers).items():
        yield f"  {_pluralize(count, 'layer')}: {_describe_layer(shape)}"
    yield (
        f"  block size {report.block_size}, chunk size {report.chunk_size:,}, "
        f"tensor parallel {report.tensor_parallel}, {report.kv_dtype} KV cache"
    )
    for note in report.notes:
        yield _wrap_text(note, "  note: ")
    for finding in report.findings:
        yield f"\nFAIL {finding.check}"
        yield _wrap_text(finding.summary, "  ")
        yield _wrap_text(finding.arithmetic, "  why: ")
        yield _wrap_text(finding.fix or "", "  fix: ")
        if finding.affected_versions:
            yield f"  affects: {finding.affected_versions}"
    yield ""
    for result in report.passed:
        yield _wrap_text(result.summary, f"ok   {result.check:<15}")
    for bug in report.known_bugs:
        scope = bug.affected_versions or "no known release"
        text = f"Does not apply to {report.engine}; affects {scope}. {bug.summary}"
        yield _wrap_text(text, f"note {bug.check:<15}")
    for skipped in report.not_evaluated:
        yield _wrap_text(f"Not evaluated. {skipped.reason}", f"--   {skipped.check:<15}")
    yield f"\n{_pluralize(len(report.findings), 'finding')}."


def _describe_layer(shape: LayerShape) -> str:
    if shape.heads is None or shape.kv_heads is None:
        return "recurrent state"
    span = shape.window or shape.chunk
    extent = f"{'window' if shape.window else 'chunks of'} {span:,}" if span else None
    value_size = f" (V {shape.v_head_dim})" if shape.v_head_dim else ""
    return (
        f"{_pluralize(shape.heads, 'head')}, {_pluralize(shape.kv_heads, 'KV head')}, "
        f"head size {shape.head_dim}{value_size}, {extent or f'{shape.kind} attention'}"
    )


def _pluralize(count: int, noun: str) -> str:
    """Not the renderers' formatter, whose module imports the whole report schema."""
    return f"{count} {noun}{'s' * (count != 1)}"


def _wrap_text(text: str, label: str) -> str:
    """Escapes control characters, since names and notes can come from a user's file."""
    escaped = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    indent = " " * len(label)
    return textwrap.fill(escaped, _LINE_WIDTH, initial_indent=label, subsequent_indent=indent)
