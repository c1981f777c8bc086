"""Serves /healthz and /metrics. Neither contains evidence or any text of the server."""

import socket
import socketserver
import threading
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import get_args

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from stallscope.harness.monitoring.options import parse_listen_address
from stallscope.harness.monitoring.status import MonitorState, MonitorStatus
from stallscope.scenarios.errors import InputError


class StatusServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, address: str, status: MonitorStatus) -> None:
        host, port = parse_listen_address(address)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.status = status
        self.registry = CollectorRegistry()
        self.registry.register(_StatusCollector(status))
        try:
            super().__init__((host, port), _RequestHandler)
        except (OSError, UnicodeError, TypeError) as error:
            raise InputError(f"--listen: cannot listen on {address}: {error}") from None
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_: object) -> None:
        """A client that disconnects is not logged."""

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _RequestHandler(BaseHTTPRequestHandler):
    server: StatusServer
    timeout = 5

    def do_GET(self) -> None:
        status, content_type = HTTPStatus.OK, "text/plain"
        match self.path.partition("?")[0]:
            case "/healthz":
                state = self.server.status.state
                body = f"{state}\n".encode()
                status = HTTPStatus.SERVICE_UNAVAILABLE if state == "stalled" else status
            case "/metrics":
                body, content_type = generate_latest(self.server.registry), CONTENT_TYPE_PLAIN_0_0_4
            case _:
                body, status = b"not found\n", HTTPStatus.NOT_FOUND
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_: object) -> None:
        """Requests are not logged."""


class _StatusCollector:
    def __init__(self, status: MonitorStatus) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status, current_state = self._status, self._status.state
        states = GaugeMetricFamily("stallscope_state", "1 for the current state.", labels=["state"])
        for state in get_args(MonitorState):
            states.add_metric([state], state == current_state)
        yield states
        incidents = CounterMetricFamily(
            "stallscope_incidents", "Hangs and crashes.", labels=["verdict", "cause"]
        )
        for labels, count in status.incident_counts.items():
            incidents.add_metric(labels, count)
        yield incidents
        yield CounterMetricFamily("stallscope_restarts", "Of the server.", status.restart_count)
        gauges = {
            "stall_seconds": (
                "Time for which pending work has not advanced.",
                status.stall_seconds,
            ),
            "requests_running": ("Requests in the server's batch.", status.running_count),
            "requests_waiting": ("Requests in the server's queue.", status.waiting_count),
            "last_sample_timestamp_seconds": ("Unix time of the last sample.", status.update_time),
        }
        for name, (description, value) in gauges.items():
            if value is not None:
                yield GaugeMetricFamily(f"stallscope_{name}", description, value)
