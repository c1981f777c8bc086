"""A mock of servers that cannot run here, with scripted responses and failures."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SHORT_TOKENS = 16


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body.encode() if isinstance(body, str) else json.dumps(body).encode())

    def stream(self, *events):
        lines = (event if isinstance(event, str) else json.dumps(event) for event in events)
        body = "".join(f"data: {line}\n\n" for line in lines)
        self.answer(200, body, Content_Type="text/event-stream")

    def complete(self, **usage):
        counts = {"prompt_tokens": len(self.body["prompt"])}
        counts["completion_tokens"] = self.body["max_tokens"]
        last = {"choices": [{"text": "a", "finish_reason": "length"}]}
        self.stream(last, {"choices": [], "usage": counts | usage}, "[DONE]")

    def hold(self, chunk=b""):
        """Keeps the request open until the client disconnects."""
        self.stream()
        while not self.server.closing.wait(0.02):
            self.wfile.write(chunk or b": still here\n\n")

    def do_GET(self):
        self.server.seen.append((self.path, self.headers, None))
        page = self.server.pages.get(self.path)
        with suppress(ConnectionError):
            if callable(page):
                page(self)
            else:
                self.answer(404 if page is None else 200, page or "")

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers, self.body))
        with suppress(ConnectionError):
            if "prompt" not in self.body:
                self.server.on_other_request(self)
                return
            is_short = len(self.body["prompt"]) <= SHORT_TOKENS
            (self.server.on_short_prompt if is_short else self.server.on_long_prompt)(self)


@contextmanager
def start_scripted_server(on_long_prompt=Handler.complete, pages=None, **card):
    """A page is a body, or a function of the handler. `seen` has each path, headers and body."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.on_long_prompt, server.seen, server.closing = on_long_prompt, [], threading.Event()
        server.on_short_prompt = Handler.complete
        server.on_other_request = lambda handler: handler.answer(400, "")
        server.pages = {"/v1/models": {"data": [{"id": "org/tiny", **card}]}} | (pages or {})
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


def get_long_requests(server):
    bodies = (body for _, _, body in server.seen if body)
    return [body for body in bodies if len(body.get("prompt", ())) > SHORT_TOKENS]
