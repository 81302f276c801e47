"""An upstream on loopback that greets every turn and picks each question's first option, unless it
fails.
"""

import json
import random
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FAULTS = ["error", "busy", "cut", "garbage", "silence"]
USAGE = {"prompt_tokens": 1000, "completion_tokens": 10}
TIMEOUT_S = 2


def proper_reply(request):
    if request.get("stream"):
        chunks = [{"choices": [{"delta": {"content": "From above. "}}]}] * 5
        chunks.append({"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": USAGE})
        return "text/event-stream", "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])
    questions = json.loads(request["messages"][1]["content"])["questions"]
    answers = json.dumps({name: next(iter(question["options"])) for name, question in questions.items()})
    choice = {"message": {"content": answers}, "finish_reason": "stop"}
    return "application/json", json.dumps({"choices": [choice], "usage": USAGE})


class Handler(BaseHTTPRequestHandler):
    def handle(self):
        # reflexd hangs up when its own client does.
        with suppress(ConnectionError, json.JSONDecodeError):
            super().handle()

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        content_type, text = proper_reply(request)
        fault = random.choice(FAULTS) if random.random() < self.server.fault_share else None
        if fault == "silence":
            time.sleep(TIMEOUT_S + 1)
        time.sleep(self.server.delay_s)

        status = {"error": 500, "busy": 429}.get(fault, 200)
        if self.server.errors:
            status, message = self.server.errors.pop(0)
            content_type = "application/json"
            text = json.dumps({"error": {"message": message}})
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("content-length", len(text))
        self.end_headers()

        if fault == "cut":
            text = text[: len(text) // 2]
        elif fault == "garbage":
            text = text[::-1]
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class Listener(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def upstream(fault_share=0.0, delay_s=0.0, errors=()):
    """Runs the upstream, and yields its table for a config file. Its first calls get the `errors`,
    each a status and a message.
    """
    with Listener(("127.0.0.1", 0), Handler) as server:
        server.fault_share = fault_share
        server.delay_s = delay_s
        server.errors = list(errors)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield (
                f"[[upstreams]]\nname = 'frontier'\nurl = 'http://127.0.0.1:{server.server_port}/v1'\n"
                f"timeout_s = {TIMEOUT_S}\nprices = {{input = 10, output = 50}}\n"
            )
        finally:
            server.shutdown()
