"""The compile server needs no GPU, so the real one runs here."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from stallscope.harness.engine.worker.protocol import send_compile_request
from stallscope.harness.targets.engine import fork_server
from stallscope.kernels.tiles import SHARED_MEMORY, Gpu
from stallscope.scenarios.cases import Case

CAPABILITY = 86
MODEL = {"name": "one-layer", "layer_count": 1, "full": {"heads": 2, "kv_heads": 1, "head_dim": 32}}
CASE = Case(scenario="s", model=MODEL, mode="decode", tokens=301, fault="ragged-tile")


def test_a_case_finds_every_kernel_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(fork_server, "GPU_DRIVER_PATHS", [tmp_path])
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    gpu = Gpu(CAPABILITY, SHARED_MEMORY[CAPABILITY])
    with closing(fork_server.ForkServer("auto", ())) as server:
        # The request carries the cache directory, which the server did not inherit.
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
        replies = [send_compile_request(server.compile_client, gpu, [CASE]) for _ in range(2)]
        for reply in replies:
            with reply:
                assert reply.read() == b""
        assert server.log.get_text() == ""
    script = Path(__file__).with_name("list_cache_misses.py")
    neighbours = CASE.engine.model_validate({"neighbours": [{"tokens": 77}]})
    case = CASE.model_copy(update={"engine": neighbours})
    output = subprocess.check_output(
        [sys.executable, script, case.model_dump_json(), str(CAPABILITY)]
    )
    kernel_names = json.loads(output)
    assert kernel_names["misses"] == []
    assert set(kernel_names["hits"]) == {"norm_rope_write", "paged_attention", "merge_splits"}


def test_a_request_ends_at_once_without_a_server():
    with closing(fork_server.ForkServer("cpu", ())) as server:
        fork_server.Worker(server, {})
        with send_compile_request(server.compile_client, Gpu(90, 1), [CASE]) as reply:
            assert reply.read() == b""
