"""Serves the probe tests' mock vLLM engine over HTTP. Usage: mock_engine_server.py PORT [FLAG...]

A prompt over 29,184 tokens is never admitted. `--block-layer` blocks layer 2 of a long prompt.
"""

import argparse
import itertools
import select
import threading
import time
from http.server import ThreadingHTTPServer

import torch  # noqa: F401
import vllm.v1.worker.worker_base  # noqa: F401
from support.scripted_server import Handler
from vllm.v1.engine.core import EngineCore, Request

core, engine_lock, request_ids = EngineCore(), threading.Lock(), itertools.count()


def block_long_prefill(layer):
    if layer == 2 and any(each.num_computed_tokens > 4096 for each in core.scheduler.running):
        threading.Event().wait()


def run_engine():
    while True:
        with engine_lock:
            core.run_steps(bool(core.scheduler.requests))
        time.sleep(0.002)


class EngineHandler(Handler):
    def complete(self):
        request = Request(str(next(request_ids)), self.body["prompt"], self.body["max_tokens"])
        with engine_lock:
            core.scheduler.add_request(request)
        while not request.is_finished():
            is_disconnected = select.select([self.connection], [], [], 0.02)[0]
            with engine_lock:
                if is_disconnected and not request.is_finished():
                    return core.scheduler.finish_request(request.request_id)
        return super().complete()


parser = argparse.ArgumentParser()
parser.add_argument("port", type=int)
parser.add_argument("--api-key")
parser.add_argument("--block-layer", action="store_true")
arguments = parser.parse_args()
if arguments.block_layer:
    core.worker.on_layer = block_long_prefill
server = ThreadingHTTPServer(("127.0.0.1", arguments.port), EngineHandler)
server.seen, server.on_long_prompt, server.on_short_prompt = [], *[EngineHandler.complete] * 2
card = {"id": "tiny", "owned_by": "vllm", "max_model_len": 73728}
server.pages = {"/v1/models": {"data": [card]}, "/health": ""}
threading.Thread(target=server.serve_forever, daemon=True).start()
run_engine()
