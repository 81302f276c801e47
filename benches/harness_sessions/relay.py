"""A server that records each request, and passes it on to reflexd or refuses it."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


@dataclass
class Relay:
    url: str = ""
    heads: list[str] = field(default_factory=list)
    bodies: list[str] = field(default_factory=list)


@contextmanager
def relaying(port: int | None) -> Iterator[Relay]:
    relay = Relay()

    class Handler(BaseHTTPRequestHandler):
        def pass_on(self) -> None:
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            relay.heads.append(f"{self.requestline}\n{self.headers}")
            if body:
                relay.bodies.append(body.decode(errors="replace"))
            if port is None:
                self.send_error(400)
                return
            with closing(HTTPConnection("127.0.0.1", port)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                self.send_response(response.status)
                self.send_header("content-type", response.getheader("content-type", ""))
                self.end_headers()
                self.wfile.write(response.read())

        do_GET = do_HEAD = do_POST = pass_on

        def log_message(self, format: str, *args: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        relay.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield relay
        finally:
            server.shutdown()
