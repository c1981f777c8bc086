"""Reduces an LLM server's log to the lines that help with a diagnosis.

Patterns cannot recognize every form of a prompt, so a line is dropped unless it is of a known kind.
"""

from stallscope.reports.redaction.patterns import compile_pattern
from stallscope.reports.redaction.prompt_redaction import REQUEST_LOG_MARKER
from stallscope.reports.redaction.text import redact, strip_control_codes

_PREFIX = (
    r"(?:\([\w:. -]{1,60} pid=\d+[^)\n]{0,40}\) |\[rank\d+\]: ?)*+"
    r"(?P<header>"
    # vLLM and uvicorn.
    r"(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL)"
    r"(?: [\d-]{5} [\d:]{8} \[(?P<source>[^\]\n]{1,200})\] ?|: *)"
    # SGLang, whose records have no level.
    r"|\[\d{4}-[\d-]{5} [\d:.]{8,12}[^\]\n]{0,60}\] "
    # llama.cpp, with --log-prefix.
    r"|(?:[\d.]{7,20} )?(?P<letter>[DIWE]) "
    r")?"
)
# A process's prefix can occur several times at the start of one line.
_REPEATED_PREFIX = r"^(\([^()]{1,100}\) )\1+"
_REQUEST = rf"{REQUEST_LOG_MARKER}|(?:^|: )(?:request|response): +[\[{{]|^[Pp]rompt: "
# Access lines, and SGLang's settings, whose names contain words such as "timeout".
_IRRELEVANT = r"\b(?:GET|POST|PUT|DELETE) +\"?/|^server_args="
_OUTPUT_PARSER = r"(?:tool|reasoning)_parser|_detector\.py"
_STACK_START = (
    r"[ +|]*(?:(?:Exception Group )?Traceback \(most recent call last\)|File \"[^\"]+\", line \d"
    r"|(?:Current thread|Thread) (?:0x|\d)|Stack \(most recent|frame #\d|#\d+ +0x)"
)
_NATIVE_FAILURE = (
    r"[\w.]*(?:Error|Exception)\b|Fatal Python error|Segmentation fault|terminate called"
    r"|CUDA error|\s*what\(\):|\S+: GGML_ASSERT"
)
_PROBLEM = (
    r"(?i)error|exception|warn|\b(?:fatal|fail|abort|assert|timeout|timed out|out of memory|killed"
    r"|watchdog|sig(?:quit|segv|kill|term)|retract|not found|denied|cannot|unable)"
)
_STATISTICS = (
    r"Avg prompt throughput|(?:Prefill|Decode) batch|KV [Cc]ache (?:size|memory|is allocated)"
    r"|Maximum concurrency|max_total_num_tokens=|(?:eval|total) time =|prompt processing"
    r"|\b(?:loading|compile|capturing finished in|engine \(.{1,60}\)) (?:took|takes)?\s?\d"
    r"|^\[[\d,]+ lines? omitted\]$"
)


def filter_server_log(log: str) -> str:
    """Returns the tracebacks, errors, warnings and statistics of `log`, redacted.

    Each run of other lines becomes `[N lines omitted]`.
    """
    output: list[str] = []
    omitted_count, classifier = 0, _LineClassifier()
    for line in strip_control_codes(log).split("\n"):
        if not line.strip():
            continue
        if classifier.is_diagnostic(line):
            line = compile_pattern(_REPEATED_PREFIX).sub(r"\1", line)
            output += [*_describe_omission(omitted_count), line]
            omitted_count = 0
        else:
            omitted_count += 1
    return redact("".join(f"{line}\n" for line in output + _describe_omission(omitted_count)))


def _describe_omission(line_count: int) -> list[str]:
    return [f"[{line_count:,} line{'s' * (line_count > 1)} omitted]"] if line_count else []


class _LineClassifier:
    """Stateful, because a traceback or a request can continue on lines without a header."""

    def __init__(self) -> None:
        self._in_stack = self._in_request = False

    def is_diagnostic(self, line: str) -> bool:
        prefix = compile_pattern(_PREFIX).match(line)
        assert prefix, "every part of _PREFIX is optional"
        message, was_in_stack = line[prefix.end() :], self._in_stack
        self._in_stack = bool(compile_pattern(_STACK_START).match(message)) or (
            was_in_stack and message.startswith(" ")
        )
        if self._in_stack:
            self._in_request = False
            return True
        if was_in_stack and compile_pattern(_NATIVE_FAILURE).match(message):
            return True
        if compile_pattern(_REQUEST).search(message):
            self._in_request = True
            return False
        if compile_pattern(_IRRELEVANT).search(message):
            return False
        if self._in_request and not prefix["header"]:
            return bool(
                compile_pattern(_NATIVE_FAILURE).match(message)
                or compile_pattern(_STATISTICS).search(message)
            )
        self._in_request = False
        if level := prefix["level"] or prefix["letter"]:
            if level[0] in "WEC":
                return not compile_pattern(_OUTPUT_PARSER).search(prefix["source"] or "")
        elif (was_in_stack and not prefix["header"]) or any(
            compile_pattern(pattern).search(message) for pattern in (_PROBLEM, _NATIVE_FAILURE)
        ):
            return True
        return bool(compile_pattern(_STATISTICS).search(message))
