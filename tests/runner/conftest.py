import pytest

from stallscope.harness.runner.pools import local
from stallscope.harness.targets.engine.target import EngineTarget


class SharedTarget(EngineTarget):
    """Stays open at the end of a run."""

    def __exit__(self, *_):
        pass


@pytest.fixture(scope="module")
def shared_cpu_target():
    """Runs in this process that ask for the CPU share one target, so torch is imported once."""
    target, open_target = SharedTarget("cpu"), local.open_target

    def open_shared_target(config, *arguments):
        is_shared = config.device == "cpu" and config.url is None
        return target if is_shared else open_target(config, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local, "open_target", open_shared_target)
        yield
    target.close()
