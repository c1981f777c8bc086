import random
import socket
from pathlib import Path

import pytest

from stallscope.harness.probe.payload.stallscope_probe import layout
from stallscope.harness.watchdog.samplers.probe import findings
from stallscope.harness.watchdog.samplers.probe.discovery import find_listening_process
from stallscope.harness.watchdog.samplers.probe.reader import ProbeReader

# The markers of a GPU are written later than they are enqueued; `run_markers` stands for the GPU.
DEFERRED_STREAM = """
from stallscope_probe import stream
queue = []
def create_writer(segment, torch):
    global write_marker
    write_marker = stream._create_host_writer(segment)
    return lambda *marker: queue.append(marker)
def run_markers(count):
    for _ in range(count):
        write_marker(*queue.pop(0))
stream._create_cuda_writer = create_writer
from types import SimpleNamespace as Namespace
torch.version = Namespace(cuda="13.0")
torch.cuda = Namespace(current_device=int, get_device_properties=lambda _: Namespace(uuid="1-2"))
core = EngineCore(device_type="cuda")
scheduler = core.scheduler
"""


def find_segment_path(server):
    paths = Path(f"/proc/{server.process.pid}/fd").iterdir()
    return next(path for path in paths if layout.SEGMENT_NAME in str(path.readlink()))


def read_position(server):
    pending = server.reader.read_sample().ranks[0].pending
    return pending and (pending.step, pending.position, pending.shape.layer)


@pytest.mark.parametrize("first_call", [0, 2**32 - 2])
def test_the_position_follows_the_device_while_the_host_runs_ahead(start_server, first_call):
    server = start_server(
        "vllm",
        DEFERRED_STREAM,
        f"stream.get_segment().words[stream.layout.CALLS_STARTED] = {first_call}",
        f"write_marker(1, {first_call}); write_marker(2, {first_call})",
        "scheduler.add_request(Request('a', [1] * 2148)); core.run_steps(3)",
    )
    positions = [read_position(server)]
    for _ in range(12):
        positions.append(read_position(server.execute("run_markers(1)")))
    assert positions == [
        *[(1, part, layer) for layer in range(3) for part in ("before_attention", "attention")],
        (1, "after_attention", 2),
        *[(2, "attention_or_before", layer) for layer in range(3)],
        (2, "after_attention", 2),
        (3, "step", None),
        None,
    ]
    assert server.reader.read_sample().ranks[0].gpu_uuid == "GPU-1-2"


def test_a_loopback_url_is_enough_to_find_the_probe(vllm):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    vllm.execute(f"import socket; listener = socket.create_server(('127.0.0.1', {port}))")
    for host in ("127.0.0.1", "localhost"):
        with ProbeReader.from_url(f"http://{host}:{port}/v1") as reader:
            assert reader.read_sample().schedulers[0].pid == vllm.process.pid
    # Only the URL is parsed; no connection is made.
    for host in ("192.0.2.1", "example.invalid", "127.0.0.2"):
        assert find_listening_process(f"http://{host}:{port}") is None


def test_a_killed_server_leaves_no_file_and_no_sample(vllm):
    assert vllm.reader.read_sample()
    assert find_segment_path(vllm).stat().st_nlink == 0
    vllm.process.kill()
    vllm.process.wait()
    assert vllm.reader.read_sample() is None
    assert (vllm.reader.read_requests(), vllm.reader.read_environment()) == ([], None)


def test_corrupt_or_truncated_memory_raises_nothing(vllm):
    vllm.execute("scheduler.add_request(Request('a', [1] * 5000)); core.run_steps()")
    assert vllm.reader.read_sample().running_count == 1
    generator = random.Random(0)
    with find_segment_path(vllm).open("r+b", buffering=0) as file:
        for _ in range(100):
            for offset in range(0, layout.SEGMENT_BYTES, layout.REGION_BYTES):
                words = [generator.choice((0, 1, 4, -1, 2**62, -(2**63))) for _ in range(64)]
                file.seek(offset or 8)
                file.write(b"".join(word.to_bytes(8, "little", signed=True) for word in words))
            sample = vllm.reader.read_sample()
            assert sample.ranks and len(vllm.reader.read_requests()) <= layout.REQUEST_CAPACITY
            findings.find_scheduler_stall(sample)
            findings.find_stream_stall(sample, 0)
        file.truncate(0)
    assert not vllm.reader.read_sample().ranks


def test_a_probe_of_another_version_is_missing_evidence(vllm):
    with find_segment_path(vllm).open("r+b", buffering=0) as file:
        file.write(b"stallsc0")
    sample = vllm.reader.read_sample()
    assert "stallscope probe DIR" in sample.disabled_hooks[0].reason
    assert not sample.schedulers
