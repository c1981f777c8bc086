"""The oracle must detect small errors at long lengths, where random values would hide them."""

from dataclasses import replace

import pytest
import torch
import triton

from stallscope.harness.engine import core, layout
from stallscope.harness.engine.core import Engine
from stallscope.harness.engine.layout import UnsupportedCaseError
from stallscope.harness.engine.oracle.checker import REFERENCE_TOLERANCE
from stallscope.harness.engine.worker.publisher import StatusPublisher
from stallscope.kernels.attention.triton_backend import TritonBackend
from stallscope.kernels.beacon import beacon_file
from stallscope.kernels.beacon.writer import Beacon
from stallscope.kernels.cpu import CpuBackend
from stallscope.kernels.tiles import SHARED_MEMORY, Gpu
from stallscope.scenarios.cases import Case
from stallscope.scenarios.schema import MODES


def make_case(tokens, mode="decode", model="tiny", **settings):
    return Case(scenario="test", model=model, tokens=tokens, mode=mode, **settings)


class DroppedPageBackend(CpuBackend):
    def compute_attention(self, q, k_cache, v_cache, out, batch, spec):
        table = batch.block_table.clone()
        if spec.window is None and table.shape[1] > 9000:
            table[:, 9000] = table[:, 8999]
        super().compute_attention(q, k_cache, v_cache, out, replace(batch, block_table=table), spec)


def make_wrong_window_backend(error):
    class WrongWindow(CpuBackend):
        def compute_attention(self, q, k_cache, v_cache, out, batch, spec):
            spec = replace(spec, window=spec.window and spec.window + error)
            super().compute_attention(q, k_cache, v_cache, out, batch, spec)

    return WrongWindow


class ShiftedPositionBackend(CpuBackend):
    def write_cache(self, source, destination, slots, positions, projection):
        super().write_cache(
            source, destination, slots, positions + (positions >= 250_000), projection
        )


def test_healthy_engine_passes_at_256k(shared_engine):
    oracle = shared_engine.run_case(make_case("256K+1")).oracle
    assert oracle.mismatches == []
    assert 0 < oracle.worst_error < REFERENCE_TOLERANCE / 2


@pytest.mark.parametrize(
    ("backend", "layers"),
    [
        (DroppedPageBackend, {5}),
        (make_wrong_window_backend(1), {0, 1, 2, 3, 4}),
        (make_wrong_window_backend(-1), {0, 1, 2, 3, 4}),
        (ShiftedPositionBackend, {5}),
    ],
)
def test_small_error_at_256k_is_a_mismatch(shared_engine, monkeypatch, backend, layers):
    monkeypatch.setattr(core, "CpuBackend", backend)
    assert {
        row.layer for row in shared_engine.run_case(make_case("256K+1")).oracle.mismatches
    } == layers


def test_error_in_an_unsampled_row_shows_between_modes(engine, monkeypatch):
    class NegatedRowBackend(CpuBackend):
        def compute_attention(self, q, k_cache, v_cache, out, batch, spec):
            super().compute_attention(q, k_cache, v_cache, out, batch, spec)
            if len(q) == 1500:
                out[777] *= -1

    monkeypatch.setattr(core, "CpuBackend", NegatedRowBackend)
    assert engine.run_case(make_case(1500, "chunked")).oracle.mismatches == []
    mismatches = engine.run_case(make_case(1500, "single")).oracle.mismatches
    assert {(row.row, row.reference) for row in mismatches} == {(777, "the chunked mode")}


@pytest.mark.parametrize("model", ["gpt-oss-20b", "gemma-4-e4b"])
def test_all_modes_agree_on_real_geometry(engine, model):
    settings = {"increment": 200, "tensor_parallel": 2, "neighbours": [{"tokens": 33}]}
    for mode in MODES:
        result = engine.run_case(make_case(601, mode, model, engine=settings))
        assert result.oracle.mismatches == []
        assert result.oracle.compared_with == (None if mode == "single" else "single")
        assert bool(result.reused_tokens) == (mode == "incremental")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model", ["tiny", "gemma-4-e4b"])
def test_decoding_in_bursts_agrees_with_one_pass(device, model):
    beacon = Beacon(beacon_file.create_beacon_file(), torch.device(device))
    publisher = StatusPublisher.create()
    engine = Engine(beacon, publisher)
    settings = {"decode_tokens": 2 * 128 + 1, "tensor_parallel": 1 if model == "tiny" else 2}
    engine.run_case(make_case(1400, "single", model, engine=settings))
    publisher.reset()
    oracle = engine.run_case(make_case(1400, "decode", model, engine=settings)).oracle
    beacon.close()
    assert (oracle.mismatches, oracle.compared_with) == ([], "single")
    assert publisher.status.steps < 128


@pytest.mark.parametrize(
    "model",
    [
        "tiny",
        {
            "layer_count": 1,
            "pattern": ["latent"],
            "latent": {"heads": 2, "head_dim": 96, "v_head_dim": 64},
        },
    ],
    ids=["sliding", "latent"],
)
def test_recording_made_at_one_length_replays_at_the_next(engine, monkeypatch, model):
    """As a CUDA graph would, on the Triton kernels: the same launches, with the same arguments."""

    class ReplayingBackend(TritonBackend):
        def __init__(self, components, beacon):
            super().__init__(Gpu(80, SHARED_MEMORY[80], 2), components, beacon)

        def record_launches(self, launch_kernels):
            launches = []
            with monkeypatch.context() as recording:
                recording.setattr(self, "submit_launch", launches.append)
                launch_kernels()
            recorded.append(launches)
            return lambda: list(map(self.submit_launch, launches))

    if not triton.knobs.runtime.interpret:
        pytest.skip("needs TRITON_INTERPRET=1")
    recorded = []
    monkeypatch.setattr(core, "CpuBackend", ReplayingBackend)
    monkeypatch.setattr(layout, "_MAX_BURST_TOKENS", 4)
    case = make_case(47, model=model, layers=1, engine={"decode_tokens": 12, "dtype": "fp16"})
    assert engine.run_case(case).oracle.mismatches == []
    (launches,) = recorded
    # Triton would compile again for any other address.
    arguments = [each for launch in launches for each in launch.arguments.values()]
    assert {each.data_ptr() % 16 for each in arguments if torch.is_tensor(each)} == {0}


def test_case_that_cannot_fit_names_the_bytes_it_needs(engine):
    with pytest.raises(UnsupportedCaseError, match=r"needs [\d,]+ bytes .* --tensor-parallel"):
        engine.run_case(make_case("16M", "single", "gemma-4-31b", layers="all"))


def test_window_of_one_computes_a_cold_prompt(engine):
    sliding = {"heads": 1, "kv_heads": 1, "head_dim": 32, "window": 1}
    model = {"layer_count": 1, "pattern": ["sliding"], "sliding": sliding}
    result = engine.run_case(make_case(100, "single", model))
    assert (result.reused_tokens, result.oracle.mismatches) == (0, [])
