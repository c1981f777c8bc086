"""The stream markers on a real GPU."""

import os
import subprocess
import sys

import pytest
from support.cli import wait_until

from stallscope.harness.probe.installation import build_probe_environment
from stallscope.harness.watchdog.samplers.probe.reader import ProbeReader

PROGRAM = """
import types, torch
from stallscope_probe.stream import StreamTracker

values = torch.zeros(8, device="cuda")
tracker = StreamTracker("cuda", 0, 0, 0)
attention = types.SimpleNamespace(forward=lambda layer, cycles: torch.cuda._sleep(cycles))
for layer in range(3):
    tracker.add_layer(layer, 8, 128, None)
tracker.publish_layers()
tracker.wrap_attention(attention, "forward", lambda layer, cycles: layer)

def run_step(cycle_counts):
    tracker.start_step(1, 8192, 8192, True)
    for layer, cycles in enumerate(cycle_counts):
        attention.forward(layer, cycles)
        values.add_(1)
    tracker.end_step()

run_step([1, 1, 1])
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    run_step([1, 1, 1])
run_step([1, 6_000_000_000, 1])
print("enqueued", flush=True)
graph.replay()
assert values[0].item() == 9
print("completed", flush=True)
input()
"""


@pytest.mark.gpu
def test_a_long_kernel_is_located_and_a_graph_holds_no_marker():
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = build_probe_environment(os.environ)
    with (
        subprocess.Popen([sys.executable, "-c", PROGRAM], env=environment, **options) as process,
        ProbeReader.from_pid(process.pid) as reader,
    ):
        assert process.stdout.readline() == "enqueued\n"
        wait_until(lambda: reader.read_sample().ranks[0].stalled_seconds > 0.3, 20)
        pending = reader.read_sample().ranks[0].pending
        assert (pending.step, pending.shape.layer, pending.position) == (3, 1, "attention")
        assert process.stdout.readline() == "completed\n"
        sample = reader.read_sample()
        assert (sample.ranks[0].steps_completed, sample.ranks[0].calls_completed) == (3, 9)
        assert [hook.name for hook in sample.disabled_hooks] == ["scheduler"]  # It has none.
        process.communicate("\n")
