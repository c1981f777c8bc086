"""Counts the matches of `--progress` in a stream of output."""

import regex

from stallscope.reports.redaction.text import strip_control_codes
from stallscope.scenarios.errors import InputError

_MAX_LINE_BYTES = 2048
_SEARCH_TIMEOUT_SECONDS = 0.5


def compile_progress_pattern(progress: str) -> regex.Pattern[str]:
    try:
        pattern = regex.compile(progress, regex.MULTILINE)
        matches_empty_text = pattern.fullmatch("", timeout=_SEARCH_TIMEOUT_SECONDS)
    except (regex.error, ValueError, OverflowError, RecursionError, TimeoutError) as error:
        raise InputError(f"--progress: not a regular expression: {error}") from None
    if matches_empty_text:
        raise InputError("--progress: the pattern matches empty text, so anything would count")
    return pattern


class ProgressMatcher:
    """With a group named `done`, a match counts only if that group has changed."""

    def __init__(self, pattern: regex.Pattern[str]) -> None:
        self.match_count = 0
        self.has_timed_out = False
        """The pattern backtracked for too long. From then on, any output counts as a match."""
        self._pattern = pattern
        self._partial_line = b""
        self._last_done: str | None = None

    def add_output(self, data: bytes) -> None:
        if not self.has_timed_out:
            try:
                # A pattern that begins with `.*` takes time quadratic in the length of a line.
                for start in range(0, len(data), _MAX_LINE_BYTES):
                    self._search_chunk(data[start : start + _MAX_LINE_BYTES])
            except TimeoutError:
                self.has_timed_out = True
        self.match_count += self.has_timed_out

    def _search_chunk(self, data: bytes) -> None:
        # A partial line is searched at once, and again with its continuation.
        searched_length = len(strip_control_codes(self._partial_line.decode(errors="replace")))
        data = self._partial_line + data
        line_start = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._partial_line = data[line_start:][-_MAX_LINE_BYTES:]
        text = strip_control_codes(data.decode(errors="replace"))
        for match in self._pattern.finditer(text, timeout=_SEARCH_TIMEOUT_SECONDS):
            done = match.groupdict().get("done")
            if match.end() > searched_length and (done is None or done != self._last_done):
                self.match_count += 1
                self._last_done = done
