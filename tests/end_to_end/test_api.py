"""What Python callers pass, and the processes that they call from."""

import json
import os
import resource
from contextlib import ExitStack
from pathlib import Path

import pytest

from stallscope.harness import InputError, check_model, run

CONFIG = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}


def test_a_path_as_the_model_and_a_range_of_lengths(tmp_path):
    config = tmp_path / "small.json"
    config.write_text(json.dumps(CONFIG))
    options = {"modes": "single", "device": "cpu", "out": tmp_path / "run"}
    report = run(model=config, tokens=range(16, 18), **options).report
    assert [(case.tokens, case.verdict) for case in report.cases] == [(16, "pass"), (17, "pass")]
    assert "--tokens '16, 17'" in report.command
    assert check_model(config, max_length=64).model == "small"


def test_a_missing_path_is_no_hub_id():
    with pytest.raises(InputError, match="owner/absent: No such file"):
        check_model(Path("owner/absent"))


def test_a_caller_with_many_open_files(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(1024):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        report = run(tokens=16, modes="single", device="cpu", out=tmp_path).report
    assert report.cases[0].verdict == "pass"
