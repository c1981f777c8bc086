"""The part of a Ray run that is on a node: one device, with its worker and its watchdog."""

import shutil
import time
from collections import deque
from pathlib import Path

from stallscope.harness.errors import TargetError
from stallscope.harness.process.managed_process import ManagedProcess, make_scratch_path
from stallscope.harness.targets.base import CaseContext, TargetConfig
from stallscope.harness.targets.factory import open_target
from stallscope.harness.watchdog.samples import TimeoutPolicy
from stallscope.reports.schema.report import CaseResult
from stallscope.reports.schema.verdicts import FINDINGS, UNDECIDED
from stallscope.scenarios.cases import Case
from stallscope.scenarios.errors import InputError
from stallscope.scenarios.schema import Settings

_NODE_SHUTDOWN_SECONDS = 2


class DeviceActor:
    """A Ray actor, so that torch is imported once and the modes of a length share a worker.

    Records are sent as JSON and redacted here, where the node's own names and secrets are known.
    """

    def open_target(self, device: str, scenarios: list[Settings]) -> str | InputError | TargetError:
        """Returns its errors, as Ray would wrap raised ones in a traceback."""
        self._activity = "starting"
        self._snapshots: deque[str] = deque(maxlen=1)
        self._scratch = make_scratch_path()
        # Its subreaper removes the directory, however the actor ends.
        self._subreaper = ManagedProcess(["true"], scratch=self._scratch)
        try:
            self._target = open_target(TargetConfig(device=device), scenarios)
        except (InputError, TargetError) as error:
            return error
        return self._target.environment.model_dump_json()

    def run_case(self, case: str, timeouts: TimeoutPolicy) -> tuple[str, str, dict[str, bytes]]:
        """The result, the environment as it is now known, and the evidence files by name."""
        directory = self._scratch / "case"
        directory.mkdir()
        try:
            result = self._target.run_case(
                Case.model_validate_json(case),
                CaseContext(directory, self._set_activity, self._queue_snapshot, timeouts=timeouts),
            )
            files = {
                path.name: path.read_bytes() for path in filter(Path.is_file, directory.iterdir())
            }
        finally:
            self._snapshots.clear()
            shutil.rmtree(directory)
        if result.verdict in FINDINGS | UNDECIDED:
            # A node that is shutting down may kill the worker before this actor.
            time.sleep(_NODE_SHUTDOWN_SECONDS)
        return result.model_dump_json(), self._target.environment.model_dump_json(), files

    def take_status(self) -> tuple[str, str | None]:
        """Returns the current activity, and a provisional result that was not returned yet."""
        return self._activity, self._snapshots.pop() if self._snapshots else None

    def _queue_snapshot(self, result: CaseResult) -> None:
        if result.provisional:
            self._snapshots.append(result.model_dump_json())

    def _set_activity(self, text: str) -> None:
        self._activity = text
