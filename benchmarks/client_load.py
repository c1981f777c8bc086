"""Measures how punctually the client starts a trace's requests, and its peak memory."""

import asyncio
import json
import multiprocessing
import resource
import time

from stallscope.harness.targets.server.adapters.base import ServerAdapter
from stallscope.harness.targets.server.address import parse_address
from stallscope.harness.targets.server.connection import Connection
from stallscope.harness.targets.server.workloads.client import WorkloadClient
from stallscope.harness.targets.server.workloads.endpoint import Endpoint
from stallscope.harness.targets.server.workloads.portable.prompts import PlannedRequest
from stallscope.harness.targets.server.workloads.workload import Workload

HOLD_SECONDS = 3
TRACES = [(256, 1024, 0), (256, 1024, 0.005), (32, 256 * 1024, 0), (32, 256 * 1024, 0.02)]
"""Request count, prompt tokens, and seconds between starts."""


def run_server(pipe):
    """Sends its port, and then for each trace the times at which the bodies were complete."""
    arrivals = []

    async def handle_request(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        arrivals.append(time.monotonic())
        await asyncio.sleep(HOLD_SECONDS)
        event = json.dumps({"choices": [{"text": "a", "finish_reason": "length"}]})
        writer.write(
            f"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: {event}\n\n".encode()
        )
        writer.close()

    async def serve():
        server = await asyncio.start_server(handle_request, "127.0.0.1", 0, backlog=1024)
        pipe.send(server.sockets[0].getsockname()[1])
        while await asyncio.to_thread(pipe.recv):
            pipe.send(arrivals)
            arrivals.clear()

    asyncio.run(serve())


def main():
    pipe, server_pipe = multiprocessing.Pipe()
    multiprocessing.Process(target=run_server, args=(server_pipe,), daemon=True).start()
    connection = Connection(parse_address(f"127.0.0.1:{pipe.recv()}"))
    endpoint = Endpoint(connection, ServerAdapter(connection, {"id": "model"}))
    endpoint.request_format = endpoint.get_format()
    for count, tokens, interval in TRACES:
        requests = [
            PlannedRequest([(index, 0, tokens)], start_seconds=index * interval)
            for index in range(count)
        ]
        result = connection.start(WorkloadClient(endpoint, Workload(requests)).send()).result()
        pipe.send(True)
        offsets = [arrival - index * interval for index, arrival in enumerate(pipe.recv())]
        assert (result.kind, len(offsets)) == ("finished", count)
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        spread_ms = 1000 * (max(offsets) - min(offsets))
        trace = f"{count} x {tokens:,} tokens, {interval} s apart"
        print(f"{trace}: within {spread_ms:.1f} ms, {peak_mb:.0f} MB")
    pipe.send(False)
    connection.close()


if __name__ == "__main__":
    main()
