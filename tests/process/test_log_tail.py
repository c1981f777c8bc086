"""The log tail with progress bars and long lines."""

import pytest

from stallscope.harness.process.log_tail import LogTail


def get_tail(output, chunk_size):
    log = LogTail()
    for start in range(0, len(output), chunk_size):
        log.add_output(output[start : start + chunk_size])
    return log.get_text()


@pytest.mark.parametrize("chunk_size", [97, 4096, 2**20])
@pytest.mark.parametrize("template", [b"\repoch %d", b"epoch %d\r"])
def test_progress_bar_keeps_its_last_update_and_earlier_lines(template, chunk_size):
    output = b"warning: low memory\n" + b"".join(template % index for index in range(50_000))
    assert get_tail(output, chunk_size).splitlines() == ["warning: low memory", "epoch 49999"]


def test_crlf_lines_are_all_kept():
    assert get_tail(b"first\r\nsecond\r\r\n", 3).split() == ["first", "second"]


@pytest.mark.parametrize("chunk_size", [4096, 2**20])
def test_truncated_line_is_never_shown(chunk_size):
    long_line = b"token=" + b"s" * 300_000
    assert get_tail(long_line + b"\nend", chunk_size) == "end"
    assert get_tail(long_line, chunk_size) == "[the start of the output is omitted]"
    assert get_tail(long_line + b"\rredrawn", chunk_size) == "redrawn"
