"""Check that required calls are valid, and measure what their grammars cost. Needs `jsonschema`.

    constrained_calls.py BFCL_v4_multiple.jsonl

The file is the Berkeley Function Calling Leaderboard's, from github.com/ShishirPatil/gorilla.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import jsonschema
from bfcl import json_schema
from server import Server, running

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 200


def chat(server: Server, **body: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    reply = server.post("/v1/chat/completions", **body)
    return reply, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--binary", type=Path, default=Path("target/release/reflexd"))
    parser.add_argument("--timed", type=int, default=40, help="how many of the cases also run unconstrained")
    args = parser.parse_args()

    counts = {"cases": 0, "valid": 0, "invalid": 0, "cut off": 0}
    ratios: list[float] = []
    with running(args.binary, "serve", MODEL, "--device", "cpu", "--quant", "q8_0") as server:
        for case in map(json.loads, args.cases.read_text().splitlines()):
            schemas = {tool["name"]: json_schema(tool["parameters"]) for tool in case["function"]}
            tools = [{"function": {**tool, "parameters": schemas[tool["name"]]}} for tool in case["function"]]
            shared = {"messages": case["question"][0], "tools": tools, "temperature": 0}
            required = {**shared, "tool_choice": "required", "parallel_tool_calls": False}
            # This computes the prompt and compiles the grammar, so that the timings are of decoding
            # alone.
            chat(server, **required, max_tokens=1)
            reply, seconds = chat(server, **required, max_tokens=MAX_TOKENS)
            counts["cases"] += 1
            if reply["choices"][0]["finish_reason"] == "length":
                counts["cut off"] += 1
            else:
                call = reply["choices"][0]["message"]["tool_calls"][0]["function"]
                validator = jsonschema.Draft202012Validator(schemas[call["name"]])
                is_valid = validator.is_valid(json.loads(call["arguments"]))
                counts["valid" if is_valid else "invalid"] += 1
            if len(ratios) < args.timed:
                tokens = reply["usage"]["completion_tokens"]
                _, free_seconds = chat(server, **shared, tool_choice="none", ignore_eos=True, max_tokens=tokens)
                ratios.append(free_seconds / seconds)
    print(json.dumps({**counts, "constrained/free decode speed": round(statistics.median(ratios), 3)}))
    if counts["invalid"] or not counts["valid"]:
        sys.exit("some calls were invalid, or none was complete")


if __name__ == "__main__":
    main()
