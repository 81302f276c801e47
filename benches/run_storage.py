"""Replays recorded runs through reflexd turn by turn, and prints the size of its store of runs.

RUNS is a JSON list in the shape of tau-bench's results, where each item has a `traj` and a `reward`.
An upstream on loopback gives the recorded replies. The requests name no run, so the server must also
tell the conversations apart. It also prints what `reflexd advise` says of the runs, at GPT-4o's prices.

    python benches/run_storage.py gpt-4o-airline.json --tools tools.json
"""

import argparse
import json
import os
import signal
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from server import Server, running

ROOT = Path(__file__).parents[1]
PRICES = "{input = 2.5, cached_input = 1.25, output = 10}"


class Replayer(BaseHTTPRequestHandler):
    """Answers with `reply`, which is set before each turn."""

    reply: dict[str, Any] = {}

    def do_POST(self) -> None:
        request = self.rfile.read(int(self.headers["content-length"]))
        usage = {"prompt_tokens": len(request) // 4, "completion_tokens": len(str(self.reply)) // 4}
        chunk = {"choices": [{"delta": self.reply, "finish_reason": "stop"}], "usage": usage}
        body = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode()
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


def compact_size(value: Any) -> int:
    return len(json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode())


def replay(server: Server, run: dict[str, Any], tools: Any) -> int:
    """Returns the bytes of the requests that it took."""
    sent = 0
    names = set()
    for position, message in enumerate(run["traj"]):
        if message["role"] == "assistant":
            Replayer.reply = message
            body = {"model": "recorded", "messages": run["traj"][:position], "tools": tools}
            names.add(server.post("/v1/chat/completions", **body)["reflexd"]["run"])
            sent += compact_size(body)
    if len(names) != 1:
        raise RuntimeError(f"one conversation became {len(names)} runs")
    server.post("/v1/feedback", run=names.pop(), reward=run["reward"])
    return sent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--tools", type=Path, help="a JSON list of the tools that each request offers")
    parser.add_argument("--reflexd", default=ROOT / "target/release/reflexd")
    arguments = parser.parse_args()
    runs = json.loads(arguments.runs.read_text())
    tools = json.loads(arguments.tools.read_text()) if arguments.tools else []

    with ThreadingHTTPServer(("127.0.0.1", 0), Replayer) as upstream, tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=upstream.serve_forever, daemon=True).start()
        config = Path(folder, "reflexd.toml")
        url = f"http://127.0.0.1:{upstream.server_port}/v1"
        config.write_text(f"[[upstreams]]\nname = 'recorded'\nurl = '{url}'\nprices = {PRICES}\n")
        flags = ["--config", config, "--state-dir", folder, "--store-trajectories", "--encoder-model", "none"]
        with running(arguments.reflexd, "serve", ROOT / "models/tiny/llama", "--device", "cpu", *flags) as server:
            sent = sum(replay(server, run, tools) for run in runs)
            # A server that stops cleanly empties its write-ahead log into the file.
            os.kill(server.pid, signal.SIGTERM)
            os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)
        upstream.shutdown()

        stored = sum(file.stat().st_size for file in Path(folder).glob("runs.sqlite*"))
        listing = subprocess.check_output([arguments.reflexd, "runs", "list", "--json", "--state-dir", folder])
        subprocess.run([arguments.reflexd, "advise", "--state-dir", folder], check=True)

    steps = [json.loads(line)["steps"] for line in listing.splitlines()]
    transcripts = sum(compact_size(run["traj"]) for run in runs)
    print(f"{len(runs)} conversations became {len(steps)} runs of {sum(steps):,} steps")
    print(f"requests: {sent:,} bytes")
    print(f"final transcripts, as compact JSON without the tools: {transcripts:,} bytes")
    print(f"runs.sqlite: {stored:,} bytes, {stored / transcripts:.2f} times the transcripts")


if __name__ == "__main__":
    main()
