"""Measure a model whose tables stay in its files, from a cold page cache, against the same model
with them in memory.

    tables.py MODEL TEXT [--rounds 5] [--quant none]

MODEL is a folder on a disk, such as `reflexd convert` writes. TEXT needs 2,048 tokens for each
round and one more.

REFLEXD_BENCH_NO_PREFETCH and REFLEXD_BENCH_READ_DELAY_MS are for benchmarks alone and may change.
With 2 ms added to each batch of reads, a long prefill waited 810 ms for its rows without prefetch,
and under 1 ms with it.
"""

import argparse
import json
import os
import random
import re
import statistics
import urllib.request
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from server import Server, running

PREFILL_TOKENS = 2048
DECODE_TOKENS = 128

# At this temperature hardly a token comes twice, so nearly every row is read from the disk.
WILD = 2.0

NO_PREFETCH = "REFLEXD_BENCH_NO_PREFETCH=1"
SLOW_DISK = "REFLEXD_BENCH_READ_DELAY_MS=2"


def evict(model: Path) -> None:
    for path in model.glob("*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def counter(server: Server, name: str) -> float:
    with urllib.request.urlopen(f"http://127.0.0.1:{server.port}/metrics") as reply:
        return float(re.findall(rf"^reflexd_{name}_total\S* (\S+)", reply.read().decode(), re.MULTILINE)[0])


def from_proc(server: Server, file: str, field: str) -> int:
    return int(re.findall(rf"^{field}:\s+(\d+)", Path(f"/proc/{server.pid}/{file}").read_text(), re.MULTILINE)[0])


def prefill(prompt: list[int], server: Server) -> float:
    return len(prompt) / server.seconds_to_complete(prompt, 1)


def decode(prompt: list[int], temperature: float, server: Server) -> float:
    """The prompt is two tokens. The seed makes every server draw the same reply."""
    return DECODE_TOKENS / server.seconds_to_complete(prompt, DECODE_TOKENS, temperature, seed=prompt[-1])


def speeds(servers: dict[str, Server], model: Path, tokens: list[int], rounds: int) -> None:
    vocabulary = json.loads((model / "config.json").read_text())["vocab_size"]
    draws = random.Random(0)
    rates: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for index in range(rounds):
        opening = tokens[:1]
        noise = draws.sample(range(vocabulary), PREFILL_TOKENS + 2)
        workloads: dict[str, Callable[[Server], float]] = {
            "prefill of text": partial(prefill, opening + tokens[1 + index * PREFILL_TOKENS :][: PREFILL_TOKENS - 1]),
            "prefill of distinct tokens": partial(prefill, opening + noise[3:]),
            "decode": partial(decode, opening + noise[:1], 1.0),
            f"decode at temperature {WILD}": partial(decode, opening + noise[1:2], WILD),
        }
        for workload, run in workloads.items():
            for name in draws.sample(list(servers), len(servers)):
                evict(model)
                read = from_proc(servers[name], "io", "read_bytes")
                rates[workload][name].append(run(servers[name]))
                if name != "host" and from_proc(servers[name], "io", "read_bytes") == read:
                    raise SystemExit(f"nothing was read from a disk, so the cache was not cold; is {model} on one?")
    for workload, by_server in rates.items():
        resident = by_server.pop("host")
        ratios = {name: sorted(a / b for a, b in zip(own, resident, strict=True)) for name, own in by_server.items()}
        shares = [f"{name} {statistics.median(r):.0%} ({r[0]:.0%} to {r[-1]:.0%})" for name, r in ratios.items()]
        print(f"{workload}: host {statistics.median(resident):.0f} tokens/s;", "; ".join(shares))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--binary", type=Path, default=Path("target/release/reflexd"))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quant", default="none")
    args = parser.parse_args()

    with ExitStack() as stack:

        def start(tables: str, *variables: str) -> Server:
            flags = ["--device", "cpu", "--quant", args.quant, "--tables", tables, "--kv-memory", "256MiB"]
            flags += ["--speculate", "off"]
            return stack.enter_context(running("env", *variables, args.binary, "serve", args.model, *flags))

        servers = {"host": start("host"), "file": start("file"), "file without prefetch": start("file", NO_PREFETCH)}
        text = args.text.read_text()
        tokens = list[int]()
        for first in range(0, len(text), 4000):
            piece = servers["host"].post("/tokenize", prompt=text[first : first + 4000])["tokens"]
            # Only the first piece keeps the token that opens a prompt.
            tokens += piece[1:] if first else piece
        if len(tokens) <= (args.rounds + 1) * PREFILL_TOKENS:
            raise SystemExit(f"{args.text} has only {len(tokens)} tokens")
        speeds(servers, args.model, tokens, args.rounds)

        host = from_proc(servers["host"], "status", "VmRSS") * 1024
        file = from_proc(servers["file"], "status", "VmRSS") * 1024
        row_bytes = counter(servers["file"], "table_bytes") / counter(servers["file"], "table_rows")
        table = row_bytes * json.loads((args.model / "config.json").read_text())["vocab_size"]
        print(f"resident: host {host / 1e6:.0f} MB, file {file / 1e6:.0f} MB;", end=" ")
        print(f"that saves {(host - file) / table:.1%} of the tables' {table / 1e6:.0f} MB")

        waits = []
        for server in [start("file", SLOW_DISK, NO_PREFETCH), start("file", SLOW_DISK)]:
            evict(args.model)
            prefill(tokens[:1] + tokens[-PREFILL_TOKENS:], server)
            waits.append(1000 * counter(server, "table_wait_seconds"))
        print(f"a prefill with 2 ms on each batch of reads waits {waits[0]:.0f} ms without prefetch,", end=" ")
        print(f"and {waits[1]:.0f} ms with it: {1 - waits[1] / waits[0]:.1%} less")


if __name__ == "__main__":
    main()
