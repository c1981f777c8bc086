"""Prints the kernels that a case launches and Triton's cache lacks: SCRIPT CASE_JSON CAPABILITY"""

import json
import sys

import torch
import triton

from stallscope.harness.engine import precompile
from stallscope.harness.engine.faults import FAULTS
from stallscope.harness.engine.layout import Layout
from stallscope.harness.engine.observer import Observer
from stallscope.harness.engine.stack import LayerStack
from stallscope.kernels.beacon.beacon_file import create_beacon_file
from stallscope.kernels.beacon.writer import Beacon
from stallscope.kernels.tiles import SHARED_MEMORY, Gpu
from stallscope.scenarios.cases import Case

case, capability = Case.model_validate_json(sys.argv[1]), int(sys.argv[2])
gpu, components = Gpu(capability, SHARED_MEMORY[capability]), FAULTS[case.fault]
kernel_names = {"hits": [], "misses": []}
triton.knobs.compilation.listener = lambda src, cache_hit, **_: kernel_names[
    "hits" if cache_hit else "misses"
].append(src.name)
triton.runtime.driver.set_active(precompile.CompileOnlyDriver(gpu))
precompile.hash_kernel_sources()

layout, beacon = Layout(case, components.policy), Beacon(create_beacon_file(), torch.device("cpu"))
backend = precompile.DryRunBackend(gpu, components.kernels, precompile.compile_launch)
stack = LayerStack(layout, backend, beacon, lambda: None)
layout.create_driver(Observer()).run_trace(stack.run_step, layout.burst_tokens)
print(json.dumps(kernel_names))
