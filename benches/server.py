"""Start an OpenAI-compatible server, and time requests to it."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

# vLLM and SGLang compile for minutes at their first start.
START_TIMEOUT_S = 600

# A sampled workload must not depend on the model's own defaults.
UNFILTERED: dict[str, Any] = {"top_p": 1, "top_k": 0}


@dataclass
class Server:
    port: int
    pid: int
    # Completions ask for this, and otherwise for the default model.
    model: str | None = None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def complete(self, **body: Any) -> Any:
        if self.model:
            body["model"] = self.model
        return self.post("/v1/completions", **body)

    def post(self, path: str, **body: Any) -> Any:
        request = urllib.request.Request(
            self.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request) as response:
            return json.load(response)

    def seconds_to_complete(
        self, prompt: list[int] | list[list[int]], max_tokens: int, temperature: float = 0, **more: Any
    ) -> float:
        if temperature:
            more = UNFILTERED | more
        start = time.perf_counter()
        reply = self.complete(prompt=prompt, max_tokens=max_tokens, temperature=temperature, ignore_eos=True, **more)
        seconds = time.perf_counter() - start
        if reply["usage"]["completion_tokens"] != max_tokens * len(reply["choices"]):
            raise RuntimeError(f"the request did not finish: {str(reply)[:300]}")
        return seconds

    def is_healthy(self) -> bool:
        try:
            urllib.request.urlopen(f"{self.url}/health").close()
        except OSError:
            return False
        return True

    def peak_memory_mb(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) * 1024 / 1e6


def kill_group(process: subprocess.Popen[Any]) -> None:
    """Ends a process that leads its own group, with the workers that it has started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def running(*command: object, log: IO[str] | int = subprocess.DEVNULL, limit_s: float = 3600) -> Iterator[Server]:
    """The server is ended after `limit_s`, which also ends a request that hangs."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*map(str, command), "--port", str(port)]
    with (
        # A benchmark's decisions do not belong in its user's ledger.
        tempfile.TemporaryDirectory() as state,
        subprocess.Popen(
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | {"REFLEXD_STATE_DIR": state},
            process_group=0,
        ) as process,
    ):
        watchdog = threading.Timer(limit_s, kill_group, [process])
        watchdog.start()
        try:
            server = Server(port, process.pid)
            deadline = time.monotonic() + START_TIMEOUT_S
            while not server.is_healthy():
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"this did not start: {' '.join(arguments)}")
                time.sleep(0.1)
            yield server
        finally:
            watchdog.cancel()
            kill_group(process)
