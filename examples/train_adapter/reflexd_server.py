"""Start reflexd, and use its runs, rewards, exports and adapters."""

import json
import os
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Server:
    binary: Path
    state_dir: Path
    url: str

    def base_url(self, task: str, run: str) -> str:
        """Every request under this URL is stored as a step of that run."""
        return f"{self.url}/tasks/{task}/runs/{run}/v1"

    def reward(self, run: str, reward: float) -> None:
        self.post("/v1/feedback", run=run, reward=reward)

    def load_adapter(self, name: str, folder: Path) -> None:
        self.post("/v1/load_lora_adapter", lora_name=name, lora_path=str(folder.resolve()))

    def export(self, file: Path, *flags: str) -> None:
        command = [str(self.binary), "runs", "export", "--state-dir", str(self.state_dir), *flags]
        with file.open("w") as output:
            subprocess.run(command, stdout=output, env=environment(), check=True)

    def post(self, path: str, **body: object) -> None:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            without_proxy.open(request).close()
        except urllib.error.HTTPError as error:
            sys.exit(f"{path} gave status {error.code}: {error.read().decode()}")


@contextmanager
def serve(binary: Path, model: str, folder: Path, threads: int) -> Iterator[Server]:
    state_dir = folder / "state"
    log = folder / "reflexd.log"
    command = [str(binary), "serve", model, "--store-trajectories", "--state-dir", str(state_dir), "--port", "0"]
    command += ["--device", "cpu", "--threads", str(threads), "--kv-memory", "2GiB"]
    command += ["--disk-cache", "0", "--encoder-model", "none"]
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=output, env=environment()) as process,
    ):
        try:
            yield Server(binary, state_dir, wait_for_url(process, log))
        finally:
            process.terminate()


def wait_for_url(process: subprocess.Popen[bytes], log: Path) -> str:
    while process.poll() is None:
        if listening := re.search(r"listening on (http://\S+)\n", log.read_text()):
            return listening[1]
        time.sleep(0.1)
    sys.exit(f"reflexd ended with status {process.returncode} before it listened:\n{log.read_text()}")


def environment() -> dict[str, str]:
    """The settings of the user's own server, such as its keys and upstreams, must not apply to this one."""
    return {name: value for name, value in os.environ.items() if not name.startswith("REFLEXD_")}
