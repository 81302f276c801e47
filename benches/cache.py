"""Measure the disk tier and 8-bit KV on the CPU. Prints one JSON object for each result.

cache.py restart                      the first token of a long prompt: cold, and after `kill -9`
cache.py pressure path/to/replay.py   agents with plenty of KV memory and with too little, with and
without the disk cache.py perplexity TEXT_FILE         at 16 bits and at 8
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from server import Server, running
from workloads import perplexity, replay

PROMPT_TOKENS = 3600
WAIT_S = 5
PLENTY = "plenty, no disk tier"
SETUPS = {
    PLENTY: ["--disk-cache", "0"],
    "plenty": [],
    "132MiB": ["--kv-memory", "132MiB"],
    "132MiB, no disk tier": ["--kv-memory", "132MiB", "--disk-cache", "0"],
}


def report(**figures: Any) -> None:
    print(json.dumps(figures), flush=True)


def drop_from_page_cache(folder: Path) -> None:
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@dataclass
class Bench:
    binary: Path
    model: str
    runs: int

    def reflexd(self, *flags: object, quant: str = "q8_0") -> AbstractContextManager[Server]:
        return running(self.binary, "serve", self.model, "--device", "cpu", "--quant", quant, *flags)

    def first_token(self, state: str, prompt: list[int], wait_s: float = 0) -> tuple[float, Any]:
        with self.reflexd("--state-dir", state) as server:
            start = time.perf_counter()
            reply = server.complete(prompt=prompt, max_tokens=1, temperature=0, logprobs=20)
            seconds = time.perf_counter() - start
            time.sleep(wait_s)
        return seconds, reply

    def restart(self) -> None:
        for _ in range(self.runs):
            prompt = random.choices(range(1000, 40000), k=PROMPT_TOKENS)
            with tempfile.TemporaryDirectory() as state:
                cold_s, cold = self.first_token(state, prompt, WAIT_S)
                for files in ["in the page cache", "dropped from it"]:
                    seconds, warm = self.first_token(state, prompt)
                    if warm["choices"] != cold["choices"]:
                        sys.exit("the restored reply has other log-probabilities")
                    reused = round(warm["reflexd"]["cache"]["disk"] / PROMPT_TOKENS, 4)
                    times = {"cold_s": round(cold_s, 3), "restored_s": round(seconds, 3)}
                    report(files=files, reused=reused, **times, times_sooner=round(cold_s / seconds, 1))
                    drop_from_page_cache(Path(state))

    def pressure(self, script: Path) -> None:
        def measure(flags: list[str]) -> dict[str, float]:
            with self.reflexd("--speculate", "off", *flags) as server:
                return replay(script, server)

        rounds = [{name: measure(flags) for name, flags in SETUPS.items()} for _ in range(self.runs)]
        for name in SETUPS:
            report(
                setup=name,
                wall_s=[each[name]["wall_s"] for each in rounds],
                ratio=round(statistics.median(each[name]["wall_s"] / each[PLENTY]["wall_s"] for each in rounds), 3),
                computed_prompt_tokens=statistics.median(each[name]["computed_prompt_tokens"] for each in rounds),
            )

    def perplexity(self, text: Path) -> None:
        for bits in [16, 8]:
            with self.reflexd("--kv-bits", bits, "--disk-cache", 0, quant="none") as server:
                tokens = server.post("/tokenize", prompt=text.read_text())["tokens"]
                report(model=self.model, kv_bits=bits, perplexity=round(perplexity(server, tokens), 4))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--binary", type=Path, default=Path("target/release/reflexd"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=3)
    modes = parser.add_subparsers(dest="mode", required=True)
    modes.add_parser("restart")
    modes.add_parser("pressure").add_argument("script", type=Path)
    modes.add_parser("perplexity").add_argument("text", type=Path)
    args = parser.parse_args()

    bench = Bench(args.binary, args.model, args.runs)
    if args.mode == "restart":
        bench.restart()
    elif args.mode == "pressure":
        bench.pressure(args.script)
    else:
        bench.perplexity(args.text)


if __name__ == "__main__":
    main()
