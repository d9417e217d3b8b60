"""A fake OpenAI-compatible server on the loopback interface."""

import contextlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class RawResponse:
    """An HTTP response that is sent unchanged, instead of being wrapped in a chat completion."""

    status: int
    body: str = ""
    headers: dict = field(default_factory=dict)


class ChatHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.received_requests.append({**body, "path": self.path, "headers": self.headers})
        response = self.server.generate_response(body["messages"])
        if not isinstance(response, RawResponse):
            response = RawResponse(
                200, json.dumps({"choices": [{"message": {"role": "assistant", "content": response}}]})
            )
        with contextlib.suppress(ConnectionError):  # The client timed out, or was killed.
            self.send_response(response.status)
            for header in {"Content-Type": "application/json", **response.headers}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(response.body.encode())

    def log_message(self, *_):
        pass


class ChatServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, generate_response):
        super().__init__(("127.0.0.1", 0), ChatHandler)
        self.generate_response, self.received_requests = generate_response, []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.shutdown_event = threading.Event()  # Set at shutdown. Waiting for it simulates a timeout.

    @property
    def received_prompts(self):
        return [request["messages"][-1]["content"] for request in self.received_requests]


@contextlib.contextmanager
def run_chat_server(generate_response):
    """Yields a server. `generate_response` maps request messages to the reply text or a `RawResponse`."""
    with ChatServer(generate_response) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown_event.set()
            server.shutdown()
