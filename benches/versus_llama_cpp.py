"""Measure reflexd beside llama.cpp on SmolLM2-135M-Instruct. Linux only. Prints one JSON object for
each result.

    versus_llama_cpp.py --peer DIR speed
    versus_llama_cpp.py --peer DIR replay path/to/replay.py --agents 8 --turns 4
    versus_llama_cpp.py --peer DIR perplexity TEXT_FILE

DIR holds llama.cpp's bin/ folder and the model as 135M-f16.gguf, 135M-q8_0.gguf and 135M-q4_0.gguf.
reflexd quantizes the original itself. With --gguf FILE before `speed` or `perplexity`, both take
that file instead.

The replay driver can be any script that takes --port, --agents and --turns, and prints a JSON
object with `wall_s`, `prompt_tokens` and `computed_prompt_tokens`.

To leave out llama.cpp's rounding of activations, expand the file with `llama-quantize
--allow-requantize FILE OUT f16`.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from server import Server, running
from workloads import PERPLEXITY_WINDOW, PERPLEXITY_WINDOWS, bench, perplexity, replay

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

    def settings(self, quant: str) -> list[object]:
        model: list[object] = [self.gguf] if self.gguf else [MODEL, "--quant", quant]
        return [*model, "--device", "cpu", "--threads", self.threads, "--speculate", "off"]

    def reflexd(self, quant: str) -> AbstractContextManager[Server]:
        return running(self.binary, "serve", *self.settings(quant))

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
        for figure in sorted(pairs[0][1].keys() - pairs[0][0].keys()):
            own_alone = round(statistics.median(own[figure] for _, own in pairs), 3)
            print(json.dumps({"workload": name, "figure": figure, "reflexd": own_alone}), flush=True)

    def speed(self, quant: str, depth: int) -> None:
        shapes = {"prefill_tokens_per_s": [PREFILL_TOKENS, 0], "decode_tokens_per_s": [0, DECODE_TOKENS]}
        flash_attention = dict.fromkeys(shapes, "0,1")

        def their_rate(figure: str) -> float:
            """Its own benchmark, with no HTTP or sampling. The first run finds the better attention
            setting.
            """
            prompt, reply = shapes[figure]
            flags = ["-p", prompt, "-n", reply, "-d", depth, "-fa", flash_attention[figure], "-r", 1, "-o", "json"]
            rows = json.loads(output_of(*self.llama("llama-bench", quant), *flags).stdout)
            best = max(rows, key=lambda row: row["avg_ts"])
            flash_attention[figure] = str(int(best["flash_attn"]))
            return float(best["avg_ts"])

        def theirs() -> Figures:
            return {figure: their_rate(figure) for figure in shapes}

        def ours() -> Figures:
            """Unlike llama.cpp's figures, these are of whole HTTP requests."""
            lengths = ["--prompt-tokens", PREFILL_TOKENS, "--output-tokens", DECODE_TOKENS]
            [row] = bench(
                self.binary, "raw", *self.settings(quant), *lengths, "--depth", depth, "--batch", 1, "--runs", 1
            )
            return {figure: value for figure, value in row.items() if figure in shapes or "share" in figure}

        self.alternate(f"{self.weights(quant).name} at depth {depth}", theirs, ours)
        print(json.dumps({"llama.cpp's flash attention": flash_attention}))

    def replay(self, script: Path, agents: int, turns: int, peer_flags: list[str]) -> None:
        def measure(starting: AbstractContextManager[Server]) -> Figures:
            with starting as server:
                return {**replay(script, server, agents, turns), "peak_memory_mb": server.peak_memory_mb()}

        peer = [*self.llama("llama-server", "q8_0"), *peer_flags]
        name = f"{agents} agents, {turns} turns"
        self.alternate(name, lambda: measure(running(*peer)), lambda: measure(self.reflexd("q8_0")))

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
    replay.add_argument("--agents", type=int, default=8)
    replay.add_argument("--turns", type=int, default=4)
    replay.add_argument("--peer-flags", default="-np 1 -c 8192")
    modes.add_parser("perplexity").add_argument("text", type=Path)
    args = parser.parse_args()

    versus = Bench(args.binary, args.peer, args.threads, args.runs, args.gguf)
    if args.mode == "speed":
        versus.speed(args.quant, args.depth)
    elif args.mode == "replay":
        versus.replay(args.script, args.agents, args.turns, args.peer_flags.split())
    else:
        for quant in ["none"] if args.gguf else ["none", "q8_0", "q4_0"]:
            versus.perplexity(quant, args.text)


if __name__ == "__main__":
    main()
