"""The content of the beacon file after a finished launch and during a blocked one."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stallscope.harness.engine.faults import kernel as faults
from stallscope.kernels.beacon import beacon_file
from stallscope.kernels.interface import KernelComponents
from stallscope.kernels.spec import Projection

LATENT = {"head_dim": 576, "value_dim": 512, "is_latent": True}


def read_current_launch(beacon):
    """Returns the record of the launch that slot 0 names, and the slots marked by that launch."""
    records, slots = beacon_file.map_beacon_file(beacon.descriptor)
    record = records[slots[0]["launch"] % beacon_file.LAUNCH_RING_SIZE]
    slots = slots[: record["programs"]].copy()
    return record, slots[slots["launch"] == record["id"]]


def assert_launch_finished(beacon, kernel_name):
    if beacon.device.type == "cuda":
        torch.cuda.synchronize()
    record, slots = read_current_launch(beacon)
    assert kernel_name in record["kernel"].decode()
    assert record["layer"] == beacon.layer
    assert slots["done"].sum() == record["programs"] > 0


def test_every_prefill_program_reports_done(implementation):
    implementation.beacon.layer = 5
    problem = implementation.create_problem([(131, 131), (64, 300)])
    problem.run_attention(implementation.create_backend())
    kernel_name = "hopper_paged_attention" if implementation.name == "hopper" else "paged_attention"
    assert_launch_finished(implementation.beacon, kernel_name)


def test_every_decode_program_reports_done(implementation):
    implementation.create_problem([(1, 600)]).run_attention(implementation.create_backend())
    kernel_name = "paged_attention" if implementation.name == "cpu" else "merge_splits"
    assert_launch_finished(implementation.beacon, kernel_name)


def test_every_write_program_reports_done(implementation):
    rows = torch.ones(300, 2, 64, dtype=torch.float16, device=implementation.device)
    indices = torch.arange(300, device=implementation.device)
    implementation.create_backend().write_cache(rows, rows, indices, indices, Projection())
    assert_launch_finished(implementation.beacon, "norm_rope_write")


def test_beacon_file_grows_for_large_launch(implementation):
    beacon = implementation.beacon
    beacon.begin_launch("large", 300_000)
    assert len(beacon_file.map_beacon_file(beacon.descriptor)[1]) >= 300_000
    implementation.create_problem([(40, 40)]).run_attention(implementation.create_backend())
    assert_launch_finished(beacon, "paged_attention")


class HostBarrier(faults.Barrier):
    """Keeps its flags in host memory, so that the test can release a waiting kernel."""

    def create_state(self, row_count, device):
        self.flags = super().create_state(row_count, torch.device("cpu"))
        if device.type == "cuda":
            self.flags = self.flags.pin_memory()
        return self.flags


@pytest.mark.parametrize(
    "options",
    [{}, {"causal": False}, {"head_dim": 512}, {"head_dim": 512, "page_size": 64}, LATENT],
    ids=["causal", "bidirectional", "head 512", "head 512, page 64", "latent"],
)
def test_beacon_identifies_blocked_tile(implementation, monkeypatch, options):
    beacon = implementation.beacon
    if beacon.device.type == "cpu":
        monkeypatch.setattr(faults, "globaltimer", lambda: 0)
    # Rows 0 to 127 are signalled. The second sequence has rows 128 to 130.
    lengths = [(128, 128), (3, 1280)]
    problem = implementation.create_problem(lengths, head_count=2, kv_head_count=1, **options)
    barrier = HostBarrier(faults.signal_whole_tiles)
    backend = implementation.create_backend(KernelComponents(tile_wait=barrier))
    beacon.layer = 11

    def read_blocked_slots():
        slots = read_current_launch(beacon)[1]
        return slots[(slots["done"] == 0) & (slots["last_key"] == 1279)]

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(problem.run_attention, backend)
        try:
            deadline = time.monotonic() + 120
            while not len(read_blocked_slots()) and time.monotonic() < deadline:
                assert not (future.done() and future.exception())
                time.sleep(0.01)
            time.sleep(0.2)
            record, blocked_slots = read_current_launch(beacon)[0], read_blocked_slots()
        finally:
            barrier.flags.fill_(1)

    is_latent_kernel = options is LATENT and implementation.name == "hopper"
    kernel_name = "latent_attention" if is_latent_kernel else "paged_attention"
    assert record["layer"] == 11
    assert kernel_name.encode() in record["kernel"]
    locations = blocked_slots[["sequence", "head", "first_query", "last_query"]].tolist()
    assert set(locations) == {(1, 0, 1277, 1279)}
    assert (blocked_slots["first_key"] % record["keys_per_tile"] == 0).all()
    assert (blocked_slots["first_key"] >= 1024).all()
    implementation.assert_matches_reference(problem, future.result())
    assert_launch_finished(beacon, kernel_name)
