"""Check and measure reflexd on an NVIDIA GPU.

    benches/gpu.sh build              where there is Rust: pack the binaries in target/gpu
    benches/gpu.sh [--out FOLDER]     on the GPU machine, in a checkout that has target/gpu
    benches/gpu.sh rehearse           anywhere: all of it at a tiny size on the emulator, which gives no figures

The GPU machine needs no Rust and no network. It needs PyTorch, transformers, compute-sanitizer,
17 GB of temporary disk, 40 GB of GPU memory and nine minutes. It writes gpu.json and gpu.log, and
exits with 1 if any part failed.

Prefill is held against the measured rate of an 8,192-square bf16 product, and decode against the
bandwidth of a copy, on random weights of Llama 3 8B's shape. The peer is `transformers` without
compilation or graphs, and both must agree on one prompt's scores. reflexd is timed over HTTP with
speculation off.

At the Memory Attention paper's shape, tables on the host should be within 1% of tables on the
device in prefill, and 2% in decode.
"""

import argparse
import json
import os
import random
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from gpu_hybrids import REAL_HYBRIDS, REHEARSAL_HYBRIDS, Hybrid
from gpu_workloads import REAL, REHEARSAL, Decode, Shape
from server import Server, running
from workloads import bench

ROOT = Path(__file__).resolve().parent.parent
BINARIES = ["reflexd", "cuda_kernels", "end_to_end"]
MAX_BYTES = 60e6
TOTAL_S = 530
# About what an H100 costs to rent.
USD_PER_HOUR = 3
SANITIZER = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no", "--target-processes", "all"]


def build(archive: Path, profile: str) -> None:
    command = ["cargo", "test", "--locked", "--workspace", "--no-run", "--profile", profile, "--message-format", "json"]
    messages = map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines())
    # The binary is also built as a unit test, under the same name.
    built = {
        message["target"]["name"]: message["executable"]
        for message in messages
        if message.get("executable") and message["profile"]["test"] == (message["target"]["kind"] == ["test"])
    }
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        for name in BINARIES:
            subprocess.run(["strip", "-o", Path(folder) / name, built[name]], check=True)
        subprocess.run(["tar", "-czf", archive, "-C", folder, *BINARIES], check=True)
    size = archive.stat().st_size
    print(f"{archive} has {size / 1e6:.0f} MB")
    if profile == "release" and size > MAX_BYTES:
        sys.exit(f"that is over {MAX_BYTES / 1e6:.0f} MB")


def prompt(shape: Shape | Hybrid, tokens: int) -> list[int]:
    return random.choices(range(shape.vocabulary), k=tokens)


def decode_rate(server: Server, shape: Shape | Hybrid, work: Decode) -> float:
    """Tokens per second, from the time that further tokens add to a request whose prompts are
    cached.
    """
    prompts = [prompt(shape, work.context) for _ in range(work.batch)]
    seconds = partial(server.seconds_to_complete, prompts, temperature=work.temperature)
    seconds(work.steps)
    added = statistics.median(seconds(1 + work.steps) - seconds(1) for _ in range(3))
    return work.batch * work.steps / added


class Run:
    def __init__(self, binaries: Path, results: Path, log: IO[str], is_real: bool) -> None:
        self.binaries = binaries
        self.results = results
        self.log = log
        self.is_real = is_real
        self.machine = ""
        self.probe: list[float] = []
        self.suite = REAL if is_real else REHEARSAL
        self.launcher = [] if is_real else [ROOT / "kernels/emulator/run"]
        self.deadline = time.monotonic() + TOTAL_S
        self.outcomes: dict[str, str] = {}
        self.ours: dict[str, float] = {}
        self.theirs: dict[str, Any] = {}
        self.paper: dict[str, dict[str, Any]] = {}
        self.hybrids: dict[str, dict[str, float]] = {}
        self.tiers: dict[str, dict[str, float]] = {}
        self.over_http: dict[str, dict[str, float]] = {}

    def attempt(self, name: str, part: Callable[[], None]) -> None:
        """A part that fails does not stop the others, since time on the GPU is scarce."""
        start = time.monotonic()
        print(f"== {name}", file=self.log, flush=True)
        try:
            if start > self.deadline:
                raise TimeoutError("no time was left")
            part()
            self.outcomes[name] = "ok"
        except (Exception, SystemExit) as error:
            self.outcomes[name] = f"FAILED: {error}"
        print(f"{name}: {self.outcomes[name]} ({time.monotonic() - start:.0f} s)", flush=True)
        self.results.write_text(json.dumps(self.summary(), indent=2) + "\n")

    def execute(self, command: list[Any], limit_s: float) -> subprocess.CompletedProcess[str]:
        # Unlike Python's own, this timeout also ends the servers that a test has started.
        limit_s = max(1, min(limit_s, self.deadline - time.monotonic()))
        timeout = ["timeout", "--kill-after", "2", f"{limit_s:.0f}"]
        environment = {**os.environ, "REFLEXD_TEST_GPU": "1", "REFLEXD_BINARY": str(self.binaries / "reflexd")}
        folder = ROOT / "crates/reflexd"
        result = subprocess.run(
            [*timeout, *command], cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=self.log, text=True
        )
        print(result.stdout, file=self.log, flush=True)
        return result

    def check(self, binary: str, tests: str, sanitizer_tool: str | None = None) -> None:
        sanitizer = [*SANITIZER, "--tool", sanitizer_tool] if sanitizer_tool and self.is_real else []
        selection = [tests, "--skip", "emulator"]
        if not self.is_real:
            # `cargo test` runs them all on the emulator, so one is enough to show that they start
            # from here.
            listed = self.execute([self.binaries / binary, *selection, "--list"], 10).stdout
            selection = ["--exact", re.findall(r"^(\S+): test$", listed, re.MULTILINE)[0]]
        threads = "4" if tests.startswith("cuda::") else "1"
        options = [*selection, "--nocapture", "--test-threads", threads]
        limit_s = 60 if self.is_real else 200
        result = self.execute([*self.launcher, *sanitizer, self.binaries / binary, *options], limit_s)
        if result.returncode or not re.search(r"ok\. [1-9]\d* passed", result.stdout):
            raise RuntimeError(f"exit status {result.returncode}; see gpu.log")

    def measure_pytorch(self, checkpoint: Path) -> None:
        mode = "real" if self.is_real else "rehearsal"
        result = self.execute([sys.executable, ROOT / "benches/gpu_pytorch.py", checkpoint, mode], 120)
        for line in re.findall(r"^\{.*\}$", result.stdout, re.MULTILINE):
            self.theirs |= json.loads(line)
        if result.returncode:
            raise RuntimeError(f"exit status {result.returncode}; see gpu.log")

    def serving(
        self, model: Path, *flags: object, limit_s: float = 60, log: IO[str] | None = None, disk: str = "0"
    ) -> AbstractContextManager[Server]:
        """There is no state folder unless the disk tier is measured, since each new checkpoint
        would be hashed.
        """
        command = [self.binaries / "reflexd", "serve", model, "--device", "cuda", "--disk-cache", disk, *flags]
        # Replies to random tokens repeat themselves, so guessing would flatter the figures.
        command += ["--speculate", "off"]
        limit_s = min(limit_s, self.deadline - time.monotonic())
        return running(*self.launcher, *command, log=log or self.log, limit_s=limit_s, keeps_state=disk != "0")

    def measure_reflexd(self, checkpoint: Path, quant: str) -> None:
        with self.serving(checkpoint, "--quant", quant, limit_s=150) as server:
            if quant == "none":
                scored = server.complete(prompt=self.suite.probe, echo=True, logprobs=0, max_tokens=0)
                self.probe = scored["choices"][0]["logprobs"]["token_logprobs"][1:]
                tokens = self.suite.prefill_tokens
                timings = [server.seconds_to_complete(prompt(self.suite.shape, tokens), 1) for _ in range(4)]
                self.ours["prefill"] = tokens / statistics.median(timings[1:])
            for work in self.suite.decodes:
                if work.quant == quant:
                    self.ours[work.name] = decode_rate(server, self.suite.shape, work)

    def write_checkpoint(self, folder: Path) -> None:
        result = self.execute([self.binaries / "reflexd", "bench", "weights", self.suite.shape_name, folder], 120)
        if result.returncode:
            raise RuntimeError(f"exit status {result.returncode}; see gpu.log")

    def measure_over_http(self, checkpoint: Path) -> None:
        with self.serving(checkpoint, limit_s=90 if self.is_real else 200) as server:
            for name, flags in self.suite.over_http.items():
                target = ["--url", server.url, "--machine-usd-per-hour", USD_PER_HOUR]
                [self.over_http[name]] = bench(self.binaries / "reflexd", *shlex.split(flags), *target)

    def measure_tiers(self, checkpoint: Path) -> None:
        """The device has room for one prompt, and the host for two."""
        shape = self.suite.shape
        tokens = self.suite.prefill_tokens // 32 * 32
        size = tokens * shape.kv_bytes_per_token
        flags = ["--kv-memory", size + 64 * shape.kv_bytes_per_token, "--host-cache", 2 * size, "--restore", "always"]
        with self.serving(checkpoint, *flags, disk=str(8 * size)) as server:
            own = prompt(shape, tokens + 1)
            for source, others_before in [("computed", 1), ("device", 0), ("host", 1), ("disk", 4)]:
                for _ in range(others_before):
                    server.seconds_to_complete(prompt(shape, tokens + 1), 1)
                # The pause lets the disk's writer finish, so that it is neither behind nor in the
                # way.
                time.sleep(1)
                start = time.perf_counter()
                moved = server.complete(prompt=own, max_tokens=1)["reflexd"]["cache"][source]
                seconds = time.perf_counter() - start
                if moved < tokens / 2:
                    raise RuntimeError(f"only {moved} of {tokens} tokens count as {source}")
                rate = moved * shape.kv_bytes_per_token / seconds
                self.tiers[source] = {"first token ms": round(1000 * seconds, 1), "GB/s of KV": round(rate / 1e9, 2)}

    def measure_tables(self) -> None:
        standard = self.suite.paper_shape
        memory = replace(standard, is_memory_attention=True)
        for shape, rows in [
            (standard, {"standard": "device"}),
            (memory, {"device tables": "device", "host tables": "host"}),
        ]:
            with tempfile.TemporaryDirectory() as folder:
                shape.write_random_checkpoint(Path(folder))
                for name, tables in rows.items():
                    self.paper[name] = self.paper_row(Path(folder), shape, tables)
        host = self.paper["host tables"]
        device = self.paper["device tables"]
        self.paper["host/device"] = {time: round(host[time] / device[time], 3) for time in ["prefill ms", "decode ms"]}

    def paper_row(self, checkpoint: Path, shape: Shape, tables: str) -> dict[str, Any]:
        work = self.suite.paper_batch
        log_path = checkpoint / "log"
        with log_path.open("w") as log, self.serving(checkpoint, "--tables", tables, log=log) as server:
            batches = [[prompt(shape, work.context) for _ in range(work.batch)] for _ in range(8)]
            prefill = statistics.median([server.seconds_to_complete(batch, 1) for batch in batches][1:])
            decode = work.batch / decode_rate(server, shape, work)
        logged = log_path.read_text()
        print(logged, file=self.log)
        [weights] = re.findall(r"weights (.+?);", logged)
        return {"prefill ms": round(1000 * prefill, 2), "decode ms": round(1000 * decode, 3), "GPU weights": weights}

    def measure_hybrid(self, name: str, shape: Hybrid) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "model.gguf"
            shape.write_random_file(path)
            with self.serving(path) as server:
                tokens = self.suite.prefill_tokens
                timings = [server.seconds_to_complete(prompt(shape, tokens), 1) for _ in range(3)]
                rates = {}
                for work in self.suite.decodes[:2]:
                    rates[f"decode, batch {work.batch}"] = decode_rate(server, shape, work)
        rates["prefill"] = tokens / min(timings)
        self.hybrids[name] = {f"{label} tokens/s": round(rate, 1) for label, rate in rates.items()}

    def compare_probes(self) -> None:
        difference = statistics.fmean(abs(a - b) for a, b in zip(self.probe, self.theirs["probe"], strict=True))
        spread = statistics.stdev(self.theirs["probe"])
        print(f"log-probabilities differ by {difference:.4f} on average, and spread over {spread:.4f}", file=self.log)
        # Unrelated results would differ by about the whole spread.
        if not difference < spread / 5:
            raise RuntimeError("the log-probabilities are not PyTorch's, so the figures mean nothing")

    def figures(self) -> dict[str, Any]:
        shape = self.suite.shape
        tokens = self.suite.prefill_tokens
        # For each workload, the ceiling that it is held to and how much of that one token takes.
        costs = {"prefill": ("flop/s", shape.prefill_flops(tokens) / tokens)}
        costs |= {work.name: ("bytes/s", work.bytes_per_step(shape) / work.batch) for work in self.suite.decodes}
        figures: dict[str, Any] = {ceiling: self.theirs.get(ceiling) for ceiling in ["bytes/s", "flop/s"]}
        for name, rate in self.ours.items():
            ceiling, cost = costs[name]
            peer = self.theirs.get(name)
            figures[name] = {
                "tokens/s": round(rate, 1),
                f"share of {ceiling}": round(rate * cost / figures[ceiling], 3) if figures[ceiling] else None,
                "PyTorch tokens/s": round(peer, 1) if peer else None,
                "reflexd/PyTorch": round(rate / peer, 2) if peer else None,
            }
        figures |= {f"Memory Attention paper: {name}": row for name, row in self.paper.items()}
        figures |= {f"{name} in K-quants": row for name, row in self.hybrids.items()}
        figures |= {f"cache: {source}": row for source, row in self.tiers.items()}
        figures |= {f"bench: {name}": row for name, row in self.over_http.items()}
        return figures if self.is_real else dict.fromkeys(figures)

    def summary(self) -> dict[str, Any]:
        return {
            "emulated": not self.is_real,
            "machine": self.machine.splitlines(),
            "peer": self.theirs.get("versions"),
            "parts": self.outcomes,
            "figures": self.figures(),
        }

    def everything(self, with_pytorch: bool) -> None:
        self.machine = self.execute([*self.launcher, self.binaries / "reflexd", "doctor"], 90).stdout
        is_emulated = "Emulated" in self.machine
        if "auto takes cuda:0" not in self.machine or is_emulated == self.is_real:
            sys.exit(f"{self.machine}This needs a usable {'real GPU' if self.is_real else 'emulator'}.")

        self.attempt("kernels", partial(self.check, "cuda_kernels", ""))
        self.attempt("models", partial(self.check, "end_to_end", "cuda::"))
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = Path(folder)
            self.attempt("checkpoint", partial(self.write_checkpoint, checkpoint))
            for quant in dict.fromkeys(work.quant for work in self.suite.decodes):
                self.attempt(f"reflexd at --quant {quant}", partial(self.measure_reflexd, checkpoint, quant))
            self.attempt("reflexd bench", partial(self.measure_over_http, checkpoint))
            self.attempt("the tiers of the cache", partial(self.measure_tiers, checkpoint))
            if with_pytorch:
                self.attempt("PyTorch", partial(self.measure_pytorch, checkpoint))
                self.attempt("agreement with PyTorch", self.compare_probes)
        self.attempt("tables", partial(self.check, "end_to_end", "tables::"))
        self.attempt("the Memory Attention paper's rows", self.measure_tables)
        for name, shape in (REAL_HYBRIDS if self.is_real else REHEARSAL_HYBRIDS).items():
            self.attempt(name, partial(self.measure_hybrid, name, shape))
        # These come last, since their time is the hardest to foresee.
        self.attempt("kernels under racecheck", partial(self.check, "cuda_kernels", "every_barrier", "racecheck"))
        self.attempt("models under memcheck", partial(self.check, "end_to_end", "cuda::quantized", "memcheck"))
        self.attempt("kernels under memcheck", partial(self.check, "cuda_kernels", "match", "memcheck"))


def main() -> None:
    parser = argparse.ArgumentParser(
        "gpu.sh", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", nargs="?", default="run", choices=["run", "build", "rehearse"])
    parser.add_argument(
        "--out", type=Path, default=ROOT / "target/gpu-results", metavar="FOLDER", help="for the results"
    )
    parser.add_argument("--without-pytorch", action="store_true", help="leave out the ceilings and the peer")
    args = parser.parse_args()

    is_real = args.mode != "rehearse"
    archive = ROOT / "target" / ("gpu" if is_real else "gpu-rehearsal") / "binaries.tar.gz"
    if args.mode != "run":
        build(archive, "release" if is_real else "test")
    if args.mode == "build":
        return
    if not archive.exists():
        sys.exit(f"{archive} is missing; `benches/gpu.sh build` makes it")
    binaries = ROOT / "target/gpu-unpacked"
    binaries.mkdir(exist_ok=True)
    subprocess.run(["tar", "-xzf", archive, "-C", binaries], check=True)
    args.out.mkdir(parents=True, exist_ok=True)
    with (args.out / "gpu.log").open("w") as log:
        run = Run(binaries, args.out / "gpu.json", log, is_real)
        run.everything(with_pytorch=not args.without_pytorch)
    print(json.dumps(run.figures(), indent=2))
    sys.exit(any(outcome != "ok" for outcome in run.outcomes.values()))


if __name__ == "__main__":
    main()
