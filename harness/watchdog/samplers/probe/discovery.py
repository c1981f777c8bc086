"""Finds the local processes of a server."""

import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

import psutil


def find_listening_process(url: str) -> psutil.Process | None:
    """Returns the topmost process that listens at `url`, if its host is a loopback address."""
    parts = urlsplit(url)
    try:
        port = parts.port or (443 if parts.scheme == "https" else 80)
        hosts = {"127.0.0.1", "::1"} if parts.hostname == "localhost" else {parts.hostname or ""}
        addresses = [ipaddress.ip_address(host) for host in hosts]
    except ValueError:
        return None
    if not all(address.is_loopback or address.is_unspecified for address in addresses):
        return None
    hosts |= {"0.0.0.0", "::"}
    with suppress(psutil.Error):
        pids = {
            connection.pid
            for connection in psutil.net_connections("tcp")
            if connection.status == psutil.CONN_LISTEN
            and connection.laddr
            and connection.laddr.port == port
            and connection.laddr.ip in hosts
        }
        # psutil names one holder of each socket, which may be a child that inherited it.
        for pid in sorted(filter(None, pids)):
            process = psutil.Process(pid)
            while (parent := process.parent()) and _is_listening(parent, port):
                process = parent
            return process
    return None


def _is_listening(process: psutil.Process, port: int) -> bool:
    with suppress(psutil.Error):
        return any(
            connection.status == psutil.CONN_LISTEN and connection.laddr.port == port
            for connection in process.net_connections("tcp")
        )
    return False


def list_tree_pids(pid: int) -> list[int]:
    with suppress(psutil.Error):
        return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    return []
