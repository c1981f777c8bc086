"""Runs groups of cases in parallel, with one thread for each device slot."""

import threading
import time
from collections import Counter, deque
from contextlib import ExitStack, suppress
from functools import partial

from stallscope.harness.errors import RunCancelledError, TargetError, raise_if_cancelled
from stallscope.harness.runner import health
from stallscope.harness.runner.case_runner import run_planned_case
from stallscope.harness.runner.pools.base import DevicePool, DeviceSlot, TargetLostError
from stallscope.harness.runner.sharding import CaseGroup, predict_seconds
from stallscope.harness.runner.state import RunState
from stallscope.harness.targets.base import Target
from stallscope.harness.watchdog.samples import TimeoutPolicy
from stallscope.reports.schema.report import CaseReport, CaseResult
from stallscope.reports.store.plan import PlannedCase
from stallscope.scenarios.errors import InputError

MAX_ATTEMPTS = 3
_JOIN_TIMEOUT_SECONDS = 20
_POLL_SECONDS = 0.05


class CaseExecutor:
    def __init__(
        self,
        pool: DevicePool,
        groups: list[CaseGroup],
        state: RunState,
        timeouts: TimeoutPolicy,
        cancellation: threading.Event,
    ) -> None:
        self._first_target = pool.first_target
        self._slots = pool.list_slots(len(groups))
        self._state = state
        self._timeouts = timeouts
        self._run_cancellation = self._slot_cancellation = cancellation
        if len(self._slots) > 1:
            self._slot_cancellation = state.closed
            # Highest cost first, so that no long case starts when the other slots are almost done.
            on_cpu = pool.first_target.environment.device == "cpu"
            groups = sorted(groups, key=partial(predict_seconds, on_cpu=on_cpu), reverse=True)
        self._pending_groups = deque(groups)
        self._loss_counts: Counter[str] = Counter()
        self._thread_errors: list[BaseException | None] = []
        """One entry for each thread that takes no more cases."""

    def run_cases(self) -> None:
        """Raises `RunCancelledError` if cases remain."""
        if len(self._slots) == 1:
            with ExitStack() as open_targets:
                self._run_slot(self._slots[0], self._first_target, open_targets)
        elif self._slots:
            self._run_in_parallel()
        if not self._state.is_complete:
            raise RunCancelledError("no working device is left")

    def _run_in_parallel(self) -> None:
        self._state.add_note(f"Cases run in parallel on {len(self._slots)} workers.")
        threads = [
            threading.Thread(
                target=self._run_thread,
                args=(slot, None if index else self._first_target),
                daemon=True,
            )
            for index, slot in enumerate(self._slots)
        ]
        try:
            for thread in threads:
                thread.start()
            while not self._state.is_complete and len(self._thread_errors) < len(threads):
                raise_if_cancelled(self._run_cancellation)
                if any(self._thread_errors):
                    break
                time.sleep(_POLL_SECONDS)
            if error := next(filter(None, self._thread_errors), None):
                raise error
        finally:
            self._state.close()
            deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join(max(deadline - time.monotonic(), 0))

    def _run_thread(self, slot: DeviceSlot, target: Target | None) -> None:
        with ExitStack() as open_targets:
            try:
                self._run_slot(slot, target, open_targets)
                self._thread_errors.append(None)
            except BaseException as error:
                self._thread_errors.append(None if self._state.is_complete else error)
            # A GPU that failed its health check stays reserved, or a cluster would offer it again.
            self._state.closed.wait()

    def _run_slot(self, slot: DeviceSlot, target: Target | None, open_targets: ExitStack) -> None:
        while not self._state.is_complete:
            try:
                target = target or open_targets.enter_context(
                    slot.open_target(self._slot_cancellation)
                )
            except (TargetError, InputError, OSError) as error:
                self._state.add_note(f"{slot.name} gets no cases: {error}")
                return
            with suppress(TargetLostError):
                self._run_groups(slot, target)
                return
            target = None

    def _run_groups(self, slot: DeviceSlot, target: Target) -> None:
        """Returns when the run is complete, or the device has failed its health check."""
        last_case: CaseReport | None = None
        while group := self._take_group():
            try:
                while group:
                    if last_case and not self._check_health(slot, target, last_case):
                        return
                    last_case = self._run_first_case(target, group)
            finally:
                if group:
                    self._pending_groups.appendleft(group)

    def _take_group(self) -> CaseGroup | None:
        """Waits while other slots run, because one of them may requeue its cases."""
        while not self._state.is_complete:
            raise_if_cancelled(self._slot_cancellation)
            with suppress(IndexError):
                return self._pending_groups.popleft()
            time.sleep(_POLL_SECONDS)
        return None

    def _run_first_case(self, target: Target, group: CaseGroup) -> CaseReport:
        """Removes the case from `group` once it has a result."""
        raise_if_cancelled(self._slot_cancellation)
        try:
            case = run_planned_case(
                target, group[0], self._state, self._timeouts, self._slot_cancellation
            )
        except TargetLostError as error:
            if not self._record_loss(group[0], error):
                del group[0]
            raise
        del group[0]
        self._state.add_case(case)
        return case

    def _record_loss(self, planned: PlannedCase, error: TargetLostError) -> bool:
        """Returns whether the case is retried. After `MAX_ATTEMPTS` it is inconclusive."""
        case_id = planned.case.id
        self._loss_counts[case_id] += 1
        if self._loss_counts[case_id] < MAX_ATTEMPTS:
            self._state.add_note(f"{case_id} is retried, as {error}.")
            return True
        result = CaseResult(
            verdict="inconclusive", summary=f"on each of {MAX_ATTEMPTS} attempts, {error}"
        )
        directory = self._state.directory.open_case(case_id)
        self._state.add_case(directory.save_result(planned.build_identity(result), result))
        return False

    def _check_health(self, slot: DeviceSlot, target: Target, last_case: CaseReport) -> bool:
        if not health.requires_health_check(target, last_case):
            return True
        result = health.run_health_check(
            target,
            self._state.directory.open_case(last_case.id),
            partial(self._state.report_activity, last_case.id),
            self._slot_cancellation,
        )
        if result.verdict != "pass":
            self._state.add_note(
                f"{slot.name} gets no more cases: its health check after {last_case.id} "
                f"ended in {result.label}: {result.summary}"
            )
        return result.verdict == "pass"
