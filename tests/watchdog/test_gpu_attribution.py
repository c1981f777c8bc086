"""Which GPUs belong to a process tree. NVML's readings are written here, as CI has no GPU."""

from stallscope.harness.watchdog.samplers import gpu_attribution
from stallscope.harness.watchdog.samplers.gpu_attribution import (
    DeviceReading,
    attribute_devices,
    combine_readings,
)

HOST_PID = 2**22 + 1


def make_device(minor, pids, **sample):
    return DeviceReading(index=minor, minor=minor, name="H100", pids=pids, sample=sample)


def test_a_busy_neighbour_on_another_gpu_is_not_sampled():
    devices = [make_device(0, [900], utilisation=100), make_device(1, [10], utilisation=0)]
    assert attribute_devices(devices, {10: {0, 1}}) == {1: False}


def test_every_gpu_of_the_tree_is_sampled():
    devices = [make_device(0, [10]), make_device(1, [900]), make_device(2, [11, 901])]
    assert attribute_devices(devices, {10: {0}, 11: {2}}) == {0: False, 2: True}


def test_a_mig_instance_is_told_from_its_siblings_by_pid():
    assert attribute_devices([make_device(0, [900]), make_device(0, [10])], {10: {0}}) == {1: False}


def test_host_pids_in_a_container_are_matched_by_device_file():
    devices = [make_device(0, [HOST_PID]), make_device(1, [HOST_PID + 1]), make_device(2, [])]
    assert attribute_devices(devices, {10: {1, 2}}) == {1: False}


def test_a_host_pid_that_equals_ours_by_chance_does_not_select_its_gpu():
    devices = [make_device(0, [10]), make_device(1, [HOST_PID])]
    assert attribute_devices(devices, {10: {1}}) == {1: False}


def test_more_host_pids_than_processes_of_ours_mean_a_shared_gpu():
    assert attribute_devices([make_device(0, [HOST_PID, HOST_PID + 1])], {10: {0}}) == {0: True}


def test_a_process_that_could_be_on_either_of_two_gpus_is_on_neither():
    devices = [make_device(0, [HOST_PID]), make_device(1, [HOST_PID + 1])]
    assert attribute_devices(devices, {10: {0, 1}}) == {}


def test_a_tree_with_no_context_does_not_get_its_neighbours_gpu(monkeypatch):
    monkeypatch.setattr(gpu_attribution, "read_device_minors", lambda pid: {0})
    assert attribute_devices([make_device(0, [900], utilisation=100)], {10: {0}}) == {}


def test_activity_of_a_shared_gpu_is_missing_unless_it_is_idle():
    busy = combine_readings([make_device(0, [10, 900], utilisation=100, xids=[13])], [True])
    assert (busy.utilisation, busy.is_shared, busy.processes, busy.xids) == (None, True, 2, [13])
    assert combine_readings([make_device(0, [10, 900], utilisation=0)], [True]).utilisation == 0


def test_an_xid_on_an_idle_gpu_is_kept_beside_a_busy_one():
    devices = [
        make_device(0, [10], utilisation=100, xids=[]),
        make_device(3, [11], utilisation=0, xids=[79]),
    ]
    sample = combine_readings(devices, [False, False])
    assert (sample.utilisation, sample.xids, sample.utilisation_by_index) == (
        100,
        [79],
        {0: 100, 3: 0},
    )
