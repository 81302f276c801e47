"""Measure reflexd beside llama.cpp on SmolLM2-135M-Instruct. Linux only. Prints one JSON object for each result.

    versus_llama_cpp.py --peer DIR speed
    versus_llama_cpp.py --peer DIR replay path/to/replay.py
    versus_llama_cpp.py --peer DIR perplexity TEXT_FILE

DIR holds llama.cpp's bin/ folder and the model as 135M-f16.gguf, 135M-q8_0.gguf and 135M-q4_0.gguf. reflexd
quantizes the original itself. With --gguf FILE before `speed` or `perplexity`, both take that file instead.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from server import Server, running
from workloads import PERPLEXITY_WINDOW, PERPLEXITY_WINDOWS, perplexity, replay

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFILL_TOKENS = 512
DECODE_TOKENS = 128

Figures = dict[str, float]


def output_of(*command: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)


@dataclass
class Bench:
    binary: Path
    peer: Path
    threads: int
    runs: int
    gguf: Path | None

    def reflexd(self, quant: str) -> AbstractContextManager[Server]:
        model = [self.gguf] if self.gguf else [MODEL, "--quant", quant]
        return running(self.binary, "serve", *model, "--device", "cpu", "--threads", self.threads)

    def llama(self, program: str, quant: str) -> list[object]:
        return [self.peer / "bin" / program, "-m", self.weights(quant), "-t", self.threads]

    def weights(self, quant: str) -> Path:
        return self.gguf or self.peer / f"135M-{'f16' if quant == 'none' else quant}.gguf"

    def alternate(self, name: str, theirs: Callable[[], Figures], ours: Callable[[], Figures]) -> None:
        """Prints the median of each figure, and of the ratios within each pair of runs."""
        pairs = [(theirs(), ours()) for _ in range(self.runs)]
        for figure in pairs[0][0]:
            result = {
                "workload": name,
                "figure": figure,
                "llama.cpp": round(statistics.median(peer[figure] for peer, _ in pairs), 1),
                "reflexd": round(statistics.median(own[figure] for _, own in pairs), 1),
                "reflexd/llama.cpp": round(statistics.median(own[figure] / peer[figure] for peer, own in pairs), 3),
                "runs": [[round(peer[figure], 1), round(own[figure], 1)] for peer, own in pairs],
            }
            print(json.dumps(result), flush=True)

    def speed(self, quant: str, depth: int) -> None:
        def theirs() -> Figures:
            """Its own benchmark, with no HTTP or sampling, at the better attention setting for each figure."""
            shape = ["-p", PREFILL_TOKENS, "-n", DECODE_TOKENS, "-d", depth, "-fa", "0,1", "-r", 1, "-o", "json"]
            rows = json.loads(output_of(*self.llama("llama-bench", quant), *shape).stdout)
            return {
                "prefill tokens/s": max(row["avg_ts"] for row in rows if row["n_prompt"]),
                "decode tokens/s": max(row["avg_ts"] for row in rows if row["n_gen"]),
            }

        def ours() -> Figures:
            """Whole HTTP requests, after one that warms the server up and caches `depth` tokens."""
            trunk = random.choices(range(1000, 40000), k=depth)
            prompt = random.choices(range(1000, 40000), k=PREFILL_TOKENS - 1)
            with self.reflexd(quant) as server:
                server.seconds_to_complete([*trunk, 100], 8)
                prefill_s = server.seconds_to_complete([*trunk, 101, *prompt], 1)
                decode_s = server.seconds_to_complete([*trunk, 102], DECODE_TOKENS)
            return {"prefill tokens/s": PREFILL_TOKENS / prefill_s, "decode tokens/s": DECODE_TOKENS / decode_s}

        self.alternate(f"{self.weights(quant).name} at depth {depth}", theirs, ours)

    def replay(self, script: Path, peer_flags: list[str]) -> None:
        def measure(starting: AbstractContextManager[Server]) -> Figures:
            with starting as server:
                return {**replay(script, server), "peak_memory_mb": server.peak_memory_mb()}

        peer = [*self.llama("llama-server", "q8_0"), *peer_flags]
        self.alternate("8 agents, 4 turns", lambda: measure(running(*peer)), lambda: measure(self.reflexd("q8_0")))

    def perplexity(self, quant: str, text: Path) -> None:
        shape = ["-f", text, "--no-escape", "-c", PERPLEXITY_WINDOW, "--chunks", PERPLEXITY_WINDOWS]
        report = output_of(*self.llama("llama-perplexity", quant), *shape)
        theirs = float(re.findall(r"Final estimate: PPL = ([\d.]+)", report.stdout + report.stderr)[0])
        tokenize = [self.peer / "bin/llama-tokenize", "-m", self.weights(quant), "--no-escape", "--ids"]
        tokens = json.loads(output_of(*tokenize, "-f", text).stdout)
        with self.reflexd(quant) as server:
            if server.post("/tokenize", prompt=text.read_text())["tokens"] != tokens:
                sys.exit("reflexd tokenizes the text differently")
            ours = perplexity(server, tokens)
        result = {
            "weights": self.weights(quant).name,
            "llama.cpp": theirs,
            "reflexd": round(ours, 4),
            "ratio": round(ours / theirs, 4),
        }
        print(json.dumps(result), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", type=Path, required=True, metavar="DIR")
    parser.add_argument("--binary", type=Path, default=Path("target/release/reflexd"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--gguf", type=Path, metavar="FILE")
    modes = parser.add_subparsers(dest="mode", required=True)
    speed = modes.add_parser("speed")
    speed.add_argument("--quant", default="q8_0", choices=["none", "q8_0", "q4_0"])
    speed.add_argument("--depth", type=int, default=0, help="tokens already in the context")
    replay = modes.add_parser("replay")
    replay.add_argument("script", type=Path)
    replay.add_argument("--peer-flags", default="-np 1 -c 8192")
    modes.add_parser("perplexity").add_argument("text", type=Path)
    args = parser.parse_args()

    bench = Bench(args.binary, args.peer, args.threads, args.runs, args.gguf)
    if args.mode == "speed":
        bench.speed(args.quant, args.depth)
    elif args.mode == "replay":
        bench.replay(args.script, args.peer_flags.split())
    else:
        for quant in ["none"] if args.gguf else ["none", "q8_0", "q4_0"]:
            bench.perplexity(quant, args.text)


if __name__ == "__main__":
    main()
