import pytest
import torch

from stallscope.harness.engine.core import Engine
from stallscope.harness.engine.worker.publisher import StatusPublisher
from stallscope.kernels.beacon import beacon_file
from stallscope.kernels.beacon.writer import Beacon


def create_engine():
    beacon = Beacon(beacon_file.create_beacon_file(), torch.device("cpu"))
    return Engine(beacon, StatusPublisher.create())


engine = pytest.fixture(create_engine, name="engine")
# Shared by a module, so that the float64 reference of a long case is computed once.
shared_engine = pytest.fixture(create_engine, name="shared_engine", scope="module")
