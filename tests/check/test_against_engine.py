"""Boundaries found on the real scheduler, compared with `check_model` and `find_limits_at`."""

from bisect import bisect_left

import pytest

from stallscope.harness.check import check_model, find_limits_at
from stallscope.harness.engine.faults import FAULTS
from stallscope.harness.engine.layout import Layout
from stallscope.harness.engine.policy import SchedulerPolicy
from stallscope.harness.engine.request import Request
from stallscope.harness.engine.scheduler import RequestRejectedError
from stallscope.scenarios.cases import Case
from stallscope.scenarios.traces import TokenSegment


def build_case(model="gemma-4-31b", mode="single", **engine):
    return Case(scenario="s", mode=mode, tokens="64K", model=model, engine=engine)


def find_first_rejected_length(case, policy):
    def is_rejected(tokens):
        trial = case.model_copy(update={"tokens": tokens})
        scheduler = Layout(trial, policy).create_scheduler()
        try:
            scheduler.submit_request(Request(0, tokens, (TokenSegment(0, 0, tokens),)))
        except RequestRejectedError:
            return True
        return not scheduler.schedule_step()

    return 1 + bisect_left(range(1, case.tokens + 1), True, key=is_rejected)


@pytest.mark.parametrize("model", ["gemma-4-31b", "gemma-4-e4b", "gpt-oss-20b"])
@pytest.mark.parametrize(
    ("block_size", "chunk", "pool"),
    [(16, 2048, None), (16, 8192, None), (128, 1000, None), (32, 1, None), (64, 2048, 300)],
)
def test_the_admission_wall_is_the_engines_boundary(model, block_size, chunk, pool):
    report = check_model(
        model, engine="generic", block_size=block_size, chunk_size=chunk, pool_blocks=pool
    )
    wall = report.findings[0].figures
    assert wall["pool"] == "sliding"
    engine_case = build_case(
        model, block_size=block_size, token_budget=chunk, sliding_pool_blocks=pool
    )
    faulty = FAULTS["swa-admission"].policy
    assert find_first_rejected_length(engine_case, faulty) == wall["first_hang"]
    assert "behind the window" in find_limits_at(engine_case, wall["first_hang"])[0].description

    assert find_first_rejected_length(engine_case, SchedulerPolicy()) > engine_case.tokens


@pytest.mark.parametrize("model", ["llama-3.1-8b", "gemma-4-31b"])
def test_an_uncounted_null_block_is_reported(model):
    engine_case = build_case(model, "chunked", max_length="64K")
    boundary = find_first_rejected_length(engine_case, FAULTS["null-block"].policy)
    assert "null block" in find_limits_at(engine_case, boundary)[0].description


@pytest.mark.parametrize(
    ("settings", "first_failing", "kinds"),
    [
        ({}, 1, []),
        ({}, 1000, []),
        ({}, 49, ["block"]),
        ({}, 1025, ["window", "tile", "block"]),
        ({}, 131_073, ["int32", "tile", "block"]),
        ({"tensor_parallel": 2}, 131_073, ["tile", "block"]),
        ({"token_budget": 1000}, 5001, ["chunk"]),
        ({"mode": "incremental", "increment": 100}, 301, ["chunk"]),
        ({"full_pool_blocks": 101}, 1601, ["pool", "block"]),
    ],
)
def test_limits_at_a_boundary(settings, first_failing, kinds):
    assert [limit.kind for limit in find_limits_at(build_case(**settings), first_failing)] == kinds
