"""Each layer kind and block size, through the scheduler, the kernels, the oracle and `call`."""

from dataclasses import replace

import pytest
import torch

from stallscope.harness.engine import core
from stallscope.harness.engine.core import Engine
from stallscope.harness.engine.oracle.checker import REFERENCE_TOLERANCE
from stallscope.harness.engine.worker.publisher import StatusPublisher
from stallscope.kernels.beacon import beacon_file
from stallscope.kernels.beacon.writer import Beacon
from stallscope.scenarios.cases import Case
from stallscope.scenarios.schema import MODES

ATTENTION = {"heads": 2, "kv_heads": 1, "head_dim": 64}
MODELS = {
    "latent": {"pattern": ["latent"], "latent": {"heads": 2, "head_dim": 576, "v_head_dim": 512}},
    "narrow-v": {"full": ATTENTION | {"head_dim": 192, "v_head_dim": 128}, "qkv_norm": True},
    "wide-v": {"full": ATTENTION | {"v_head_dim": 128}},
    "per-layer-heads": {"pattern": ["full"] * 2, "full": ATTENTION, "heads_pattern": [2, 6]},
    "chunked": {"pattern": ["chunked"], "chunked": ATTENTION | {"chunk": 200}},
    "recurrent": {
        "pattern": ["recurrent", "full"],
        "full": ATTENTION,
        "recurrent": {"heads": 4, "head_dim": 64, "state_size": 64},
    },
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make_case(kind, tokens, mode, backend=None, **engine):
    model = {"layer_count": len(MODELS[kind].get("pattern", ["full"])), **MODELS[kind]}
    return Case(scenario="s", model=model, tokens=tokens, mode=mode, backend=backend, engine=engine)


@pytest.fixture(params=DEVICES)
def device_engine(request):
    beacon = Beacon(beacon_file.create_beacon_file(), torch.device(request.param))
    yield Engine(beacon, StatusPublisher.create())
    beacon.close()


def alter_attention(monkeypatch, alter):
    """Applies `alter(batch, spec)` to each call of the native back end, on either device."""
    for name in ("CpuBackend", "TritonBackend"):

        class AlteredBackend(getattr(core, name)):
            def compute_attention(self, q, k_cache, v_cache, out, batch, spec):
                super().compute_attention(q, k_cache, v_cache, out, *alter(batch, spec))

        monkeypatch.setattr(core, name, AlteredBackend)


@pytest.mark.parametrize("kind", MODELS)
def test_all_modes_agree_with_the_reference(device_engine, kind):
    for mode in MODES:
        result = device_engine.run_case(make_case(kind, 601, mode, increment=250, decode_tokens=20))
        assert result.oracle.mismatches == []
        assert 0 < result.oracle.worst_error < REFERENCE_TOLERANCE / 2
        assert result.oracle.compared_with == (None if mode == "single" else "single")
        assert bool(result.reused_tokens) == (mode == "incremental")
        assert result.attention_kernels


@pytest.mark.parametrize("block_size", [1, 100, 256, 544])
def test_any_block_size_runs(device_engine, block_size):
    for mode in ("incremental", "decode"):
        case = make_case("chunked", 1130, mode, block_size=block_size, increment=600)
        assert device_engine.run_case(case).oracle.mismatches == []


@pytest.mark.parametrize("backend", ["sdpa", "flex", "examples.plain_attention:attention"])
@pytest.mark.parametrize("kind", ["latent", "narrow-v", "chunked"])
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_external_back_end_runs_each_kind(engine, monkeypatch, request, backend, kind):
    monkeypatch.syspath_prepend(request.config.rootpath)
    result = engine.run_case(make_case(kind, 450, "chunked", backend))
    assert (result.oracle.mismatches, result.attention_kernels) == ([], [backend])


@pytest.mark.parametrize("replacement", ["null page", "previous page"])
def test_dropped_latent_page_is_a_mismatch(device_engine, monkeypatch, replacement):
    def drop_page(batch, spec):
        table = batch.block_table.clone()
        if table.shape[1] > 700:
            table[:, 700] = 0 if replacement == "null page" else table[:, 699]
        return replace(batch, block_table=table), spec

    alter_attention(monkeypatch, drop_page)
    oracle = device_engine.run_case(make_case("latent", "16K+1", "decode")).oracle
    assert oracle.worst_error > 2 * REFERENCE_TOLERANCE
    assert oracle.mismatches


@pytest.mark.parametrize("error", [-1, 1])
def test_wrong_attention_chunk_size_is_a_mismatch(engine, monkeypatch, error):
    alter_attention(monkeypatch, lambda batch, spec: (batch, replace(spec, chunk_size=200 + error)))
    (mismatch,) = engine.run_case(make_case("chunked", 500, "single")).oracle.mismatches
    assert mismatch.row == min(200, 200 + error)
