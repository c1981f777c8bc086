"""The oracle on traces: shared prefixes, cancellation, preemption and reallocated blocks."""

import pytest
import torch

from stallscope.harness.engine import core
from stallscope.harness.engine.kv_cache import BlockPool
from stallscope.kernels.cpu import CpuBackend
from stallscope.scenarios.cases import Case, make_trace_case
from stallscope.scenarios.schema import Settings

ATTENTION = {"heads": 2, "kv_heads": 1, "head_dim": 32}
MODEL = {
    "layer_count": 2,
    "pattern": ["sliding", "full"],
    "sliding": ATTENTION | {"window": 64},
    "full": ATTENTION,
}
BRANCHES = [
    {"tokens": 300, "output_tokens": 5},
    {"tokens": 401, "start_after": 0, "prefix": {"request": 0, "tokens": 203}},
    {"tokens": 500, "start_after": 1, "prefix": {"request": 1, "tokens": 350}},
]


def make_case(requests, **engine):
    return make_trace_case(Settings(model=MODEL, engine=engine), "s", requests)


def alter_output(monkeypatch, alter):
    class AlteredBackend(CpuBackend):
        def compute_attention(self, q, k_cache, v_cache, out, batch, spec):
            super().compute_attention(q, k_cache, v_cache, out, batch, spec)
            alter(out, v_cache, batch)

    monkeypatch.setattr(core, "CpuBackend", AlteredBackend)


def test_branching_prefixes_are_reused_and_correct(engine):
    result = engine.run_case(make_case(BRANCHES))
    assert (result.oracle.mismatches, result.reused_tokens) == ([], 192 + 336)


def test_reuse_of_a_block_past_the_shared_prefix_is_a_mismatch(engine, monkeypatch):
    find_cached_blocks = BlockPool.find_cached_blocks

    def find_one_block_too_many(pool, segments, count):
        first = segments[0]
        return find_cached_blocks(pool, [first._replace(stop=first.stop + 16)], count)

    monkeypatch.setattr(BlockPool, "find_cached_blocks", find_one_block_too_many)
    mismatches = engine.run_case(make_case(BRANCHES[:2])).oracle.mismatches
    assert {mismatch.request_index for mismatch in mismatches} == {1}


def test_cancelled_and_preempted_requests_are_checked_as_far_as_they_ran(engine):
    requests = [
        {"tokens": 90, "output_tokens": 40, "count": 2},
        {"tokens": 200, "start_after": 0, "cancel_after_seconds": 0.02},
        {"tokens": 50, "cancel_after_seconds": 0},
    ]
    result = engine.run_case(make_case(requests, token_budget=64, full_pool_blocks=15))
    assert (result.oracle.mismatches, result.leaked_blocks) == ([], {})
    assert result.oracle.row_count > 100


def test_concurrent_copies_agree_between_modes(engine):
    for mode in ("single", "incremental", "decode"):
        settings = {"increment": 100, "decode_tokens": 4, "neighbours": [{"tokens": 9}]}
        case = Case(
            scenario="s", model=MODEL, tokens=250, mode=mode, concurrency=3, engine=settings
        )
        oracle = engine.run_case(case).oracle
        assert (oracle.mismatches, oracle.compared_with) == (
            [],
            (mode != "single" and "single") or None,
        )


def test_error_that_a_second_request_overwrites_is_a_mismatch(engine, monkeypatch):
    def negate_row(out, v_cache, batch):
        if len(out) == 400:
            out[77] *= -1

    alter_output(monkeypatch, negate_row)
    requests = [{"tokens": 200}, {"tokens": 200, "prefix": {"request": 0, "tokens": 150}}]
    mismatches = engine.run_case(make_case(requests)).oracle.mismatches
    assert {(each.row, each.reference) for each in mismatches} == {(77, "an earlier computation")}


@pytest.mark.parametrize("output_tokens", [0, 70])
def test_unused_slots_hold_nan_also_in_reallocated_blocks(engine, monkeypatch, output_tokens):
    padding_is_nan = []

    def inspect_padding(out, v_cache, batch):
        for table, kv_len in zip(batch.block_table, batch.kv_lens, strict=True):
            padding = v_cache[table[(kv_len - 1) // 16], (kv_len - 1) % 16 + 1 :]
            padding_is_nan.append(bool(padding.isnan().all() and v_cache[0].isnan().all()))

    alter_output(monkeypatch, inspect_padding)
    requests = [{"tokens": 128}, {"tokens": 37, "output_tokens": output_tokens, "start_after": 0}]
    case = make_case(requests, full_pool_blocks=9, sliding_pool_blocks=9)
    assert engine.run_case(case).oracle.mismatches == []
    assert set(padding_is_nan) == {True}


@pytest.mark.parametrize(("slope", "is_abrupt"), [(1.0, True), (0.0005, False)])
def test_mismatch_tells_a_first_wrong_row_from_a_growing_error(
    engine, monkeypatch, slope, is_abrupt
):
    def scale_late_rows(out, v_cache, batch):
        out *= 1 + slope * (torch.arange(len(out)) - 299).clamp(min=0)[:, None, None]

    alter_output(monkeypatch, scale_late_rows)
    mismatch = engine.run_case(make_case([{"tokens": 340}])).oracle.mismatches[0]
    assert mismatch.is_abrupt == is_abrupt
    assert (mismatch.row == 300 == mismatch.last_accurate_row + 1) == is_abrupt
