"""For each JSON request on stdin, compiles a layer's kernels and prints their resource usage."""

import json
import sys

import torch
from triton import OutOfResources

from stallscope.harness.engine.faults import FAULTS
from stallscope.kernels.attention.planner import TritonPlanner
from stallscope.kernels.interface import KernelComponents
from stallscope.kernels.spec import AttentionSpec, PagedBatch, Projection, compute_rope_frequencies
from stallscope.kernels.tiles import SHARED_MEMORY, Gpu

VALUE_DIMS = {192: 128, 576: 512}
LATENT_HEAD_DIM = 576


class Compiler(TritonPlanner):
    def __init__(self, capability, fault, use_gluon):
        components = FAULTS[fault].kernels if fault else KernelComponents()
        super().__init__(Gpu(capability, SHARED_MEMORY[capability]), components)
        self.use_gluon = use_gluon
        self.kernels = []

    def supports_gluon(self):
        return self.use_gluon

    def submit_launch(self, launch):
        compiled = launch.compile_for_gpu(self.gpu)
        ptx = compiled.asm["ptx"]
        self.kernels.append(
            {
                "name": compiled.name,
                "shared_bytes": compiled.metadata.shared,
                "valid_barrier_count": ptx.count("mbarrier.init") - ptx.count("mbarrier.inval"),
            }
        )


def compile_layer(
    capability, head_dim, page_size=16, fault=None, use_gluon=False, prefill_only=False
):
    compiler = Compiler(capability, fault, use_gluon)
    value_dim = VALUE_DIMS.get(head_dim, head_dim)
    q = torch.zeros(2, 8, head_dim, dtype=torch.bfloat16)
    k_cache, table = q.new_zeros(8, page_size, 2, head_dim), torch.zeros(1, 8, dtype=torch.int32)
    v_cache = k_cache[..., :value_dim]
    if head_dim != LATENT_HEAD_DIM:
        v_cache = v_cache.clone()
    sinks = torch.zeros(8) if head_dim == 64 else None
    spec = AttentionSpec(1.0, window=1024 if head_dim == 256 else None, sinks=sinks)
    out = q.new_zeros(2, 8, value_dim)
    compiler.compute_attention(q, k_cache, v_cache, out, PagedBatch.build([2], [2], table), spec)
    if not prefill_only:
        compiler.compute_attention(
            q[:1], k_cache, v_cache, out[:1], PagedBatch.build([1], [2], table), spec
        )
        indices = torch.arange(2)
        frequencies = compute_rope_frequencies(head_dim - value_dim or head_dim, 1e4)
        compiler.write_cache(q, q, indices, indices, Projection(torch.ones(value_dim), frequencies))
    return compiler.kernels


if __name__ == "__main__":
    for line in sys.stdin:
        try:
            response = compile_layer(**json.loads(line))
        except OutOfResources as error:
            response = {"error": str(error)}
        print(json.dumps(response), flush=True)
