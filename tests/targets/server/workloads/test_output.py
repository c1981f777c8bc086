"""Wrong output that no server here returns on demand, from a scripted one."""

import random
import subprocess
import sys
import threading
import time

import pytest
from support.scripted_server import start_scripted_server

from stallscope.harness import api
from stallscope.harness.targets.server.address import parse_address
from stallscope.harness.targets.server.workloads.portable.completion import (
    Completion,
    measure_distances,
)
from stallscope.scenarios.errors import InputError


class SimulatedModel:
    """Its logprobs follow from the prompt's end, and are wrong when `is_wrong`.

    `noise` differs in each request. `rounding` is the same for equal prompts on an equal path, and
    only long prompts have a second path.
    """

    def __init__(self, is_wrong=lambda request: False, noise=0.01, rounding=0):
        self._is_wrong, self._noise, self._rounding = is_wrong, noise, rounding
        self._seen, self._open_count, self._lock = set(), 0, threading.Lock()
        self._batch_count = 0

    def __call__(self, handler):
        prompt = bytes(handler.body["prompt"])
        with self._lock:
            self._open_count += 1
            key = (handler.body.get("cache_salt"), prompt[:32])
            request = {"length": len(prompt), "is_cached": key in self._seen}
            self._seen.add(key)
            self._batch_count += self._open_count > 1
            batch_count, is_batched = self._batch_count, self._open_count > 1
        time.sleep(0.3 if len(prompt) == 999 else 0)
        with self._lock:
            request["is_batched"] = is_batched or self._batch_count > batch_count
            self._open_count -= 1
        values = random.Random(prompt[-16:] + bytes([self._is_wrong(request)]))
        errors = random.Random(prompt + bytes([request["is_batched"] and len(prompt) > 500]))
        top = {
            token: -values.uniform(0, 2 if self._rounding else 5)
            + random.gauss(0, self._noise)
            + errors.choice((-1, 0, 1)) * self._rounding
            for token in "abcdefghijklmnopqrst"[: 20 if self._rounding else 5]
        }
        logprobs = {"tokens": ["a"], "token_logprobs": [top["a"]], "top_logprobs": [top]}
        choice = {"text": "a", "finish_reason": "length", "logprobs": logprobs}
        handler.stream({"choices": [choice]}, "[DONE]")


def run_on(tmp_path, respond, **options):
    with start_scripted_server(respond, owned_by="vllm") as server:
        run = api.run(url=server.url, out=tmp_path, **{"tokens": 999, "modes": "single"} | options)
        case = run.report.cases[-1]
        if case.verdict == "mismatch":
            script = run.folder / "cases" / case.id / "reproduce.py"
            assert subprocess.run([sys.executable, "-I", "-S", script, server.url]).returncode == 1
        return case


@pytest.mark.parametrize("noise", [0, 0.1])
def test_rounding_noise_is_not_a_mismatch(tmp_path, noise):
    case = run_on(tmp_path, SimulatedModel(noise=noise), concurrency=3)
    assert (case.verdict, case.check.rows) == ("pass", 3)


def test_rounding_that_short_and_repeated_prompts_do_not_show_is_not_a_mismatch(tmp_path):
    case = run_on(tmp_path, SimulatedModel(noise=0, rounding=0.4), concurrency=3)
    assert (case.verdict, case.check.rows) == ("pass", 3)


def test_a_chosen_token_below_the_listed_ones_adds_no_distance():
    def build_completion(last_listed):
        top = {"a": -1, last_listed: -2}
        logprobs = {"tokens": ["z"], "token_logprobs": [-15], "top_logprobs": [top]}
        completion = Completion(1)
        completion.add_event({"choices": [{"text": "z", "logprobs": logprobs}]})
        return completion

    assert measure_distances(build_completion("b"), build_completion("c")) == [0]


def test_output_that_is_wrong_only_in_a_batch_is_found(tmp_path):
    model = SimulatedModel(lambda request: request["is_batched"])
    assert run_on(tmp_path / "alone", model).verdict == "pass"
    case = run_on(tmp_path / "batched", model, concurrency=3)
    assert (case.verdict, "in a batch" in case.summary) == ("mismatch", True)


@pytest.mark.parametrize("modes", ["single", "single,incremental"])
def test_output_that_is_wrong_only_on_a_cached_prefix_is_found(tmp_path, modes):
    model = SimulatedModel(lambda request: request["is_cached"])
    assert run_on(tmp_path, model, tokens=3000, modes=modes).verdict == "mismatch"


def test_an_incremental_case_alone_never_sends_its_whole_prompt_cold(tmp_path):
    with start_scripted_server(SimulatedModel(), owned_by="vllm") as server:
        (case,) = api.run(
            url=server.url, tokens=3000, modes="incremental", out=tmp_path
        ).report.cases
        assert [len(body["prompt"]) for _, _, body in server.seen if body].count(3000) == 1
    assert (case.verdict, "not compared" in case.summary) == ("pass", True)


@pytest.mark.parametrize(
    ("event", "phrase"),
    [
        (
            {
                "choices": [
                    {
                        "finish_reason": "length",
                        "logprobs": {"tokens": ["a"], "token_logprobs": [None]},
                    }
                ]
            },
            "not finite",
        ),
        (
            {
                "choices": [{"text": "aa", "finish_reason": "length"}],
                "usage": {"completion_tokens": 2},
            },
            "max_tokens",
        ),
        (
            {"choices": [{"text": "", "finish_reason": "stop"}], "usage": {"completion_tokens": 0}},
            "no tokens",
        ),
    ],
)
def test_invalid_output_is_a_mismatch(tmp_path, event, phrase):
    case = run_on(tmp_path, lambda handler: handler.stream(event, "[DONE]"))
    assert (case.verdict, phrase in case.summary) == ("mismatch", True)


def test_a_server_without_logprobs_passes_and_says_that_nothing_was_checked(tmp_path):
    case = run_on(tmp_path, lambda handler: handler.complete())
    assert (case.verdict, "not checked" in case.summary) == ("pass", True)


def test_a_truncated_prompt_is_inconclusive(tmp_path):
    case = run_on(tmp_path, lambda handler: handler.complete(prompt_tokens=512))
    assert (case.verdict, "truncated" in case.summary) == ("inconclusive", True)


@pytest.mark.parametrize(
    ("url", "option", "expected"),
    [
        ("localhost:8000", None, "completions"),
        ("http://localhost:8000/v1/chat/completions/", None, "chat"),
        ("localhost:8000/v1/embeddings", None, "embeddings"),
        ("http://localhost:8000/v1", " Chat", "chat"),
    ],
)
def test_the_api_follows_from_the_option_or_the_path(url, option, expected):
    address = parse_address(url, option)
    assert (address.root, address.api) == ("http://localhost:8000", expected)


def test_an_api_that_contradicts_the_path_is_refused():
    with pytest.raises(InputError, match="path of --url"):
        parse_address("localhost:8000/v1/embeddings", "chat")
