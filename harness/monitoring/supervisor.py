"""The monitor's loop: connect, observe until an incident, wait for the recovery, and repeat."""

import contextlib
import math
import time
from collections import Counter
from threading import Event

from stallscope.harness.errors import RunCancelledError, TargetError, raise_if_cancelled
from stallscope.harness.monitoring.hook import HookRunner
from stallscope.harness.monitoring.incidents import IncidentStore
from stallscope.harness.monitoring.options import MonitorOptions
from stallscope.harness.monitoring.session import MonitorSession
from stallscope.harness.monitoring.status import MonitorListener, MonitorState, MonitorStatus
from stallscope.harness.process.exit_status import describe_exit
from stallscope.harness.process.tree import has_ended
from stallscope.harness.targets.base import CaseContext
from stallscope.harness.targets.server.errors import ServerStartError
from stallscope.harness.targets.server.samples import ServerSample
from stallscope.harness.targets.server.server import Server
from stallscope.harness.watchdog.monitor import monitor_session
from stallscope.harness.watchdog.samples import TimeoutPolicy
from stallscope.reports.schema.report import CaseResult
from stallscope.scenarios.errors import InputError

ONCE_SECONDS = 7.0
"""With the start, the evidence and the bundle, `--once` then ends within 10 s."""
_MIN_ONCE_OBSERVATION_SECONDS = 3.0
_RECONNECT_INTERVAL_SECONDS = 1.0
_ERROR_BACKOFF_SECONDS = 5.0
_CANCELLATION_POLL_SECONDS = 0.1
_IDLE_DEBOUNCE_SECONDS = 2.0


class _SessionEndedError(Exception):
    """Leaves `monitor_session` without a final diagnosis, which could pause a healthy server."""


class MonitorSupervisor:
    def __init__(
        self,
        options: MonitorOptions,
        store: IncidentStore,
        status: MonitorStatus,
        listener: MonitorListener,
        cancellation: Event,
    ) -> None:
        self._options, self._store, self._status = options, store, status
        self._listener, self._cancellation = listener, cancellation
        self._has_ended = Event()
        """Set on `cancellation` or at the deadline."""
        self._hooks = None
        if options.hook_command:
            timeout_seconds = options.hook_timeout_seconds
            self._hooks = HookRunner(options.hook_command, timeout_seconds, listener.on_event)
        self._server: Server | None = None
        self._is_connected = False
        self._deadline = math.inf
        self._last_busy_time = -math.inf
        self._last_logged: tuple[MonitorState, str] | None = None

    def run(self) -> None:
        """Raises `TargetError` if the server was never reached."""
        options = self._options
        if options.target.serve is None:
            self._start_timer()
        try:
            with contextlib.suppress(RunCancelledError):
                while True:
                    self._run_cycle()
            if not self._server:
                raise TargetError("the monitor ended before the server answered")
        except ServerStartError as error:
            self._store.save_result(CaseResult(verdict="inconclusive", summary=str(error)))
            self._store.open_directory.save_server_log(error.log, is_startup_failure=True)
            raise
        finally:
            if self._hooks:
                self._hooks.close()
            if self._server:
                self._server.close()

    def _run_cycle(self) -> None:
        server = self._connect()
        try:
            self._observe(server)
        except RunCancelledError:
            raise
        except Exception as error:
            if self._options.once:
                raise
            # A full disk, or a bug in stallscope, must not stop a server that `--serve` started.
            self._set_state("unknown", f"monitoring failed: {type(error).__name__}: {error}")
            self._wait(_ERROR_BACKOFF_SECONDS)
        finally:
            self._store.close_incident()
        if self._options.once and self._store.writer.report.cases:
            raise RunCancelledError

    def _start_timer(self) -> None:
        default_seconds = ONCE_SECONDS if self._options.once else math.inf
        self._deadline = time.monotonic() + (self._options.duration_seconds or default_seconds)

    def _send_heartbeat(self) -> None:
        self._status.update_time = time.time()
        self._listener.on_status(self._status)
        is_expired = time.monotonic() >= self._deadline and not self._options.once
        if is_expired or self._cancellation.is_set():
            self._has_ended.set()

    def _wait(self, seconds: float = 0) -> None:
        """Raises `RunCancelledError` at the end of the run."""
        self._send_heartbeat()
        raise_if_cancelled(self._has_ended)
        # Not `Event.wait`: a signal handler that sets the event would deadlock on its lock.
        end_time = time.monotonic() + seconds
        while time.monotonic() < end_time:
            time.sleep(_CANCELLATION_POLL_SECONDS)
            raise_if_cancelled(self._cancellation)

    def _connect(self) -> Server:
        options = self._options
        while not (self._server and self._is_connected):
            try:
                self._open_server()
            except (TargetError, InputError) as error:
                # A gateway may answer 404 during a restart, but at the start that is a wrong URL.
                is_wrong_input = isinstance(error, InputError) and not self._server
                if is_wrong_input or options.once or options.target.serve is not None:
                    raise
                self._set_state("unreachable", str(error))
                self._wait(_RECONNECT_INTERVAL_SECONDS)
        return self._server

    def _open_server(self) -> None:
        target, server = self._options.target, self._server
        if target.serve is not None:
            self._set_state("unreachable", "starting the server")
        if server:
            if server.tree and has_ended(server.tree.root):
                server.tree = None
            server.reconnect(self._has_ended, self._send_heartbeat)
            self._status.restart_count += 1
        else:
            server = self._server = Server(
                target, self._has_ended, self._send_heartbeat, self._listener.on_server_output
            )
            if target.serve is not None:
                self._start_timer()
        self._is_connected = True
        self._record_environment(server)
        sources = {
            "metrics": server.adapter.metrics_path,
            "processes": server.tree,
            "GPU": server.gpu,
            "probe": server.probe and server.probe.read_sample(),
        }
        available = ", ".join(name for name, source in sources.items() if source) or "HTTP only"
        event = "restarted" if self._status.restart_count else "connected"
        self._listener.on_event(f"{event}: {server.adapter.name} server; reading {available}")

    def _record_environment(self, server: Server) -> None:
        self._store.writer.report.environment = server.read_environment()
        with contextlib.suppress(OSError):
            self._store.writer.save()

    def _observe(self, server: Server) -> None:
        """Returns when an incident has ended, or the server must be connected again."""
        timeouts = TimeoutPolicy(stall_after_seconds=self._options.stall_after_seconds)
        context = CaseContext(self._store.open_directory.path, timeouts=timeouts)
        session = MonitorSession(server, self._options, context, self._handle_sample)
        with session.sampler, contextlib.suppress(_SessionEndedError):
            result = self._record_incident(session, server)
            while result.verdict != "crash" and not self._options.once:
                session.detector.process_sample(sample := session.read_sample(math.inf))
                session.report_activity(sample)
        if self._options.once and self._store.writer.report.cases:
            return
        if session.has_lost_server or session.detector.status == "unreachable":
            self._disconnect(server)
            return
        if session.incident:
            self._record_recovery(session, session.incident)
        if not server.is_identified or (server.tree and not server.gpu):
            try:
                server.identify()
            except (TargetError, InputError):
                self._is_connected = False
            self._record_environment(server)

    def _record_incident(self, session: MonitorSession, server: Server) -> CaseResult:
        announced = None
        for result in monitor_session(session, Event()):
            case = self._store.save_result(result)
            if result is not announced:
                announced = result
                location = f" Location: {result.location.summary}." if result.location else ""
                label = "suspicion" if result.provisional else result.label
                self._listener.on_event(f"{case.id}: {label}: {result.summary}{location}")
            if result.provisional and session.detector.must_decide:
                break
        if server.managed:
            self._store.open_directory.save_server_log(server.managed.log.get_text())
        if result.verdict in ("hang", "crash"):
            self._status.incident_counts = self._status.incident_counts + Counter(
                [(result.verdict, result.cause or "")]
            )
        if result.verdict == "hang":
            directory = self._store.directory
            self._set_state("stalled", f"the evidence is in {directory.markdown_path}")
            if self._hooks:
                self._hooks.start_hook(
                    case, directory, server.tree.root.pid if server.tree else None
                )
        return result

    def _record_recovery(self, session: MonitorSession, incident: CaseResult) -> None:
        assert session.detector.window
        seconds = session.detector.window.last.seconds - incident.seconds
        self._listener.on_event(f"{self._store.open_id}: recovered after {seconds:.0f} s")
        self._status.state = "unknown"
        if incident.provisional:
            incident.verdict, incident.provisional = "pass", False
            incident.slowdown = slowdown = session.detector.state.slowdown
            incident.summary = "A suspected stall ended without a hang."
            incident.summary += f" It was slow: {slowdown.description}." if slowdown else ""
            incident.next_steps = []
            self._save_pass(incident)

    def _save_pass(self, result: CaseResult) -> None:
        # A passive timeline has no end, so a replay could not give this verdict.
        self._store.open_directory.timeline_path.unlink(missing_ok=True)
        self._store.save_result(result)

    def _disconnect(self, server: Server) -> None:
        self._is_connected = False
        self._status.running_count = self._status.waiting_count = self._status.kv_usage = None
        self._status.stall_seconds = 0
        returncode = server.managed.process.wait() if server.managed else None
        reason = "closed its port" if returncode is None else describe_exit(returncode)
        self._set_state("unreachable", f"the server {reason}")
        if returncode == 0:
            raise RunCancelledError

    def _handle_sample(self, session: MonitorSession, sample: ServerSample) -> None:
        self._update_status(session, sample)
        self._wait()
        if session.has_lost_server and self._options.once:
            raise TargetError("the server stopped accepting connections")
        if self._server and not self._server.is_identified and sample.health_response_count:
            raise _SessionEndedError  # It answers again, so its adapter can be selected.
        if self._options.once:
            self._check_once(session, sample)
        elif session.has_lost_server or session.has_recovered:
            raise _SessionEndedError

    def _check_once(self, session: MonitorSession, sample: ServerSample) -> None:
        if session.is_healthy:
            summary = f"The server is healthy: {self._status.describe()}."
            self._save_pass(CaseResult(verdict="pass", summary=summary, seconds=sample.seconds))
            self._listener.on_event(f"pass: {summary}")
            raise _SessionEndedError
        is_observed = (
            self._options.duration_seconds or sample.seconds >= _MIN_ONCE_OBSERVATION_SECONDS
        )
        session.detector.must_decide = bool(is_observed) and time.monotonic() >= self._deadline
        if session.detector.must_decide and session.incident:
            raise _SessionEndedError  # Its suspicion is already saved.

    def _update_status(self, session: MonitorSession, sample: ServerSample) -> None:
        status, load, now = self._status, sample.load, time.monotonic()
        status.stall_seconds = session.detector.state.stalled.seconds
        if load:
            status.running_count, status.waiting_count = load.running_count, load.waiting_count
            status.kv_usage = load.kv_usage
        state: MonitorState = session.detector.status
        if state == "busy":
            self._last_busy_time = now
        elif state == "idle" and now - self._last_busy_time < _IDLE_DEBOUNCE_SECONDS:
            state = "busy"
        if session.incident and state != "unreachable":
            state = "stalled" if session.incident.verdict == "hang" else "suspected"
        elif state == "unknown" and session.is_healthy:
            state = "idle"
        elif state == "unknown" and sample.seconds < _IDLE_DEBOUNCE_SECONDS:
            return
        self._set_state(state)

    def _set_state(self, state: MonitorState, detail: str = "") -> None:
        self._status.state = state
        last_state, last_detail = self._last_logged or (None, "")
        if state != last_state or (detail and detail != last_detail):
            self._last_logged = state, detail
            self._listener.on_event(f"{state}: {detail}" if detail else self._status.describe())
