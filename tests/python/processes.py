"""Starts the real binary, named by REFLEXD_BINARY, and vllm-router in front of several."""

import os
import re
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

TINY = Path(__file__).parents[2] / "models/tiny"


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    url: str = ""

    def metric(self, name, key="", **labels):
        """The sum of the samples with these labels, as Prometheus's own parser reads them."""
        request = urllib.request.Request(self.url + "/metrics", headers={"x-api-key": key})
        with urllib.request.urlopen(request) as reply:
            families = text_string_to_metric_families(reply.read().decode())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        assert samples, name
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def eventually(find, limit_s=60):
    """Calls `find` until it returns something true, and returns that."""
    deadline = time.monotonic() + limit_s
    while not (found := find()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return found


@contextmanager
def started(command, find_url, **variables):
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        environment = {**os.environ, "REFLEXD_STATE_DIR": folder, **variables}
        with subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment) as process:
            server = Server(process, Path(log.name))

            def url():
                if process.poll() is not None:
                    pytest.fail(f"the server did not start: {server.log.read_text()}")
                return find_url(server)

            try:
                # It may have a model to download.
                server.url = eventually(url, limit_s=900)
                yield server
            finally:
                process.kill()


def reflexd(*arguments, launcher=(), device="cpu", **variables):
    def find_url(server):
        return "".join(re.findall(r"listening on (http://[\d.:]+)\D", server.log.read_text()))

    command = [*launcher, os.environ["REFLEXD_BINARY"], "serve", "--port", 0, "--device", device, *arguments]
    return started(command, find_url, **variables)


def router(replicas):
    # The system picks two free ports, which are given back for the router to take.
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        port = one.getsockname()[1]
        metrics_port = other.getsockname()[1]

    def find_url(_):
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
            return f"http://127.0.0.1:{port}"

    flags = ["--policy", "cache_aware", "--cb-failure-threshold", 3, "--port", port, "--prometheus-port", metrics_port]
    return started(["vllm-router", *flags, "--worker-urls", *(replica.url for replica in replicas)], find_url)
