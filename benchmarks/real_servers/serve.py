"""Runs a real server with the probe and the fault plugin, for measure.py, until it is terminated.

The server is started by `stallscope run --serve`, whose URL is a forwarded port. That port opens
only for the `spin_serve` stage. The other stages use the server's own port, so one start serves
them all.
"""

import argparse
import os
import shlex
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

from server import PLUGIN_DIRECTORY, SPIN_TOKENS, STALLSCOPE, switches


def start_server(directory: Path, command: str, forwarded_port: int) -> subprocess.Popen:
    pid_path, log_path = (shlex.quote(str(directory / name)) for name in ("pid", "server.log"))
    paths = filter(None, (os.environ.get("PYTHONPATH"), str(PLUGIN_DIRECTORY)))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        switches.PATH_VARIABLE: str(directory / "switches"),
        # Other plugins would add their own cost to both requests of a pair.
        "VLLM_PLUGINS": "stallscope_faults",
        "SGLANG_PLUGINS": "stallscope_faults",
    }
    with (directory / "spin_serve.log").open("w") as log:
        return subprocess.Popen(
            [
                *STALLSCOPE,
                *("run", "--url", f"http://127.0.0.1:{forwarded_port}"),
                *("--serve", f"echo $$ > {pid_path}; exec > {log_path} 2>&1; {command}"),
                *("--tokens", str(SPIN_TOKENS), "--modes", "single"),
                *("--out", directory / "spin_serve"),
            ],
            env=environment,
            stdout=log,
            stderr=log,
        )


def forward_connections(listener: socket.socket, port: int, directory: Path) -> None:
    while not (directory / "forward").exists():
        time.sleep(0.1)
    listener.listen()
    while True:
        client, _ = listener.accept()
        try:
            server = socket.create_connection(("127.0.0.1", port))
        except OSError:
            client.close()
            continue
        for pair in ((client, server), (server, client)):
            threading.Thread(target=copy_stream, args=pair, daemon=True).start()


def copy_stream(source: socket.socket, destination: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 16):
            destination.sendall(data)
    with suppress(OSError):
        destination.shutdown(socket.SHUT_RDWR)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=lambda text: Path(text).absolute())
    parser.add_argument("port", type=int, help="where COMMAND listens on 127.0.0.1")
    parser.add_argument("command", help="a shell command that starts the server")
    options = parser.parse_args()
    directory = options.directory
    directory.mkdir(parents=True)
    (directory / "port").write_text(str(options.port))
    switches.open_switches(directory / "switches")
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        process = start_server(directory, options.command, listener.getsockname()[1])
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: process.terminate())
        arguments = (listener, options.port, directory)
        threading.Thread(target=forward_connections, args=arguments, daemon=True).start()
        process.wait()
    (directory / "ended").touch()


if __name__ == "__main__":
    main()
