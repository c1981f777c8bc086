"""A Ray cluster as a pool: an actor for scenario GPU, or for scenario node if there are none."""

import importlib.util
import logging
import os
import re
import signal
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stallscope.harness.errors import RunCancelledError, TargetError, raise_if_cancelled
from stallscope.harness.runner.cancellation import Cancellation
from stallscope.harness.runner.pools.base import DevicePool, DeviceSlot, TargetLostError
from stallscope.harness.runner.pools.ray_actor import DeviceActor
from stallscope.harness.targets.base import CaseContext, Target, TargetCapabilities, TargetConfig
from stallscope.reports.schema.report import CaseResult, Environment
from stallscope.scenarios.cases import Case
from stallscope.scenarios.errors import InputError
from stallscope.scenarios.schema import Settings

_ADDRESS = re.compile(r"(?:\[([0-9a-f:]+)\]|([\w.-]+)):([0-9]{1,5})", re.I | re.A)
_CONNECT_TIMEOUT_SECONDS = 10
_PLACEMENT_TIMEOUT_SECONDS = 900
_POLL_SECONDS = 0.25
_NODE_VARIABLES = {
    # Ray would kill a worker's subreaper, and leave the hung worker running.
    "RAY_kill_child_processes_on_worker_exit": "false",
}


@contextmanager
def open_ray_pool(
    address: str, config: TargetConfig, scenarios: Sequence[Settings], cancellation: Cancellation
) -> Iterator[DevicePool]:
    device = config.device.strip().lower()
    if config != TargetConfig(device=config.device):
        raise InputError(
            "--ray runs the built-in engine, so it does not go with --url, --pid or --serve"
        )
    if device not in ("auto", "cpu", "cuda"):
        raise InputError("--device: with --ray it is auto, cpu or cuda, as Ray picks the GPUs")
    # Opening a target reads only their back ends, and a resumed run passes all of its cases.
    backend_scenarios = list({scenario.backend: scenario for scenario in scenarios}.values())
    with _connect_to_cluster(address) as ray:
        device, actor_count, resources = _get_capacity(ray, device)

        def open_actor(event: threading.Event) -> Target:
            return RemoteTarget(ray, resources, device, backend_scenarios, event)

        def list_slots(max_count: int) -> list[DeviceSlot]:
            return [
                DeviceSlot(f"Ray actor {index + 1}", open_actor)
                for index in range(min(actor_count, max_count))
            ]

        try:
            first_target = open_actor(cancellation.event)
        except RunCancelledError:
            raise TargetError(
                f"{cancellation.reason} before Ray had a {device} device ready"
            ) from None
        with first_target:
            yield DevicePool(first_target, list_slots)


@contextmanager
def _connect_to_cluster(address: str) -> Iterator[Any]:
    _require_listening(address)
    if not importlib.util.find_spec("ray"):
        raise InputError("--ray needs the ray extra: pip install 'ray>=2.40'")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    if ray.is_initialized():
        raise InputError("--ray: this process is already connected to Ray; call ray.shutdown()")
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise TargetError(f"--ray: cannot join the cluster at {address}: {error}") from None
        finally:
            # Ray's own handler exits with 1, which would read as a finding.
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, sigterm_handler)
        yield ray
    finally:
        ray.shutdown()


def _require_listening(address: str) -> None:
    """Ray would retry for minutes, and for some values of `address` would start a cluster."""
    if not (match := _ADDRESS.fullmatch(address)) or not 0 < int(match[3]) < 2**16:
        raise InputError(f"--ray: {address[:80]!r} is not HOST:PORT")
    try:
        socket.create_connection(
            (match[1] or match[2], int(match[3])), _CONNECT_TIMEOUT_SECONDS
        ).close()
    except (OSError, UnicodeError) as error:
        raise InputError(f"--ray: nothing answers at {address}: {error}") from None


def _get_capacity(ray: Any, device: str) -> tuple[str, int, dict[str, float]]:
    """Returns the kind of device, the number of actors, and the resources of scenario."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpu_count = sum(int(node.get("GPU", 0)) for node in nodes)
    cores = [node["CPU"] for node in nodes if node.get("CPU")]
    # With no node to match, one actor is still requested, and an autoscaler may supply it.
    if device == "cuda" or (device == "auto" and gpu_count):
        return "cuda", max(gpu_count, 1), {"num_gpus": 1, "num_cpus": 1}
    return "cpu", max(len(cores), 1), {"num_cpus": min(cores, default=1)}


class RemoteTarget(Target):
    """Runs no detector: a node that does not respond is lost by Ray's rules, and is not a hang."""

    capabilities = TargetCapabilities(applies_engine_settings=True, needs_health_check=True)

    def __init__(
        self,
        ray: Any,
        resources: dict[str, float],
        device: str,
        scenarios: list[Settings],
        cancellation: threading.Event,
    ) -> None:
        self._ray = ray
        actor_class = ray.remote(
            max_concurrency=2,
            scheduling_strategy="SPREAD",
            runtime_env={"env_vars": _NODE_VARIABLES},
            **resources,
        )(DeviceActor)
        deadline = time.monotonic() + _PLACEMENT_TIMEOUT_SECONDS
        for remaining_attempts in reversed(range(3)):
            self._actor = actor_class.remote()
            try:
                reference = self._actor.open_target.remote(device, scenarios)
                while not self._is_ready(reference, _POLL_SECONDS):
                    raise_if_cancelled(cancellation)
                    if time.monotonic() > deadline:
                        raise TargetError(
                            f"Ray had no free {device} device for {_PLACEMENT_TIMEOUT_SECONDS} s"
                        )
                if isinstance(environment := self._get_result(reference), Exception):
                    raise environment
                self.environment = Environment.from_saved(environment)
                return
            except BaseException as error:
                self.close()
                if not isinstance(error, TargetLostError):
                    raise
                if not remaining_attempts:
                    hint = "is stallscope installed on every node?"
                    raise TargetError(f"no actor starts; {hint}\n{error.__cause__}") from None

    def run_case(self, case: Case, context: CaseContext) -> CaseResult:
        reference = self._actor.run_case.remote(case.model_dump_json(), context.timeouts)
        status_reference, activity = self._actor.take_status.remote(), "starting"
        try:
            while not self._is_ready(reference, _POLL_SECONDS):
                raise_if_cancelled(context.cancellation)
                if self._is_ready(status_reference, 0):
                    activity, snapshot = self._get_result(status_reference)
                    status_reference = self._actor.take_status.remote()
                    if snapshot:
                        context.save_result(CaseResult.from_saved(snapshot))
                context.report_activity(activity)
            result, environment, files = self._get_result(reference)
        except TargetError as error:
            return CaseResult(verdict="inconclusive", summary=str(error))
        for name, content in files.items():
            (context.directory / Path(name).name).write_bytes(content)
        self.environment.versions.update(Environment.from_saved(environment).versions)
        return CaseResult.from_saved(result)

    def close(self) -> None:
        self._ray.kill(self._actor)

    def _is_ready(self, reference: Any, timeout_seconds: float) -> bool:
        return bool(self._ray.wait([reference], timeout=timeout_seconds)[0])

    def _get_result(self, reference: Any) -> Any:
        errors = self._ray.exceptions
        try:
            return self._ray.get(reference)
        except errors.RayTaskError as error:
            raise TargetError(f"stallscope failed on a node: {error.cause!r}") from None
        except errors.RayError as error:
            self.close()
            raise TargetLostError("its Ray node or actor was lost") from error
