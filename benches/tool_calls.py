"""Measure how often a model picks the right tool and arguments, unforced. Prints one JSON object.

    tool_calls.py BFCL_v4_multiple.jsonl BFCL_v4_multiple_answers.jsonl --model granite-4.0-350m

The files are the Berkeley Function Calling Leaderboard's, from github.com/ShishirPatil/gorilla.
Arguments must equal one of the listed values exactly, which is stricter than the leaderboard's own
rule.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from bfcl import json_schema
from server import running

MAX_TOKENS = 150

# Among an argument's allowed values, this one means that it may be left out.
ABSENT = ""


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def has_right_arguments(arguments: dict[str, Any], allowed: dict[str, list[Any]]) -> bool:
    if not arguments.keys() <= allowed.keys():
        return False
    return all(arguments.get(name, ABSENT) in values for name, values in allowed.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path)
    parser.add_argument("answers", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--binary", type=Path, default=Path("target/release/reflexd"))
    parser.add_argument("--first", type=int, default=200, help="take only this many cases")
    args = parser.parse_args()

    answers = {answer["id"]: answer["ground_truth"][0] for answer in read_lines(args.answers)}
    cases = read_lines(args.cases)[: args.first]
    counts = {"cases": len(cases), "called": 0, "right tool": 0, "right tool and arguments": 0}
    with running(args.binary, "serve", args.model, "--context", 4096) as server:
        for case in cases:
            tools = [{"function": {**tool, "parameters": json_schema(tool["parameters"])}} for tool in case["function"]]
            reply = server.post(
                "/v1/chat/completions",
                messages=case["question"][0],
                tools=[{"type": "function", **tool} for tool in tools],
                temperature=0,
                max_tokens=MAX_TOKENS,
                reasoning_effort="none",
            )
            [choice] = reply["choices"]
            if choice["finish_reason"] != "tool_calls":
                continue
            counts["called"] += 1
            call = choice["message"]["tool_calls"][0]["function"]
            allowed = answers[case["id"]].get(call["name"])
            if allowed is None:
                continue
            counts["right tool"] += 1
            counts["right tool and arguments"] += has_right_arguments(json.loads(call["arguments"]), allowed)
    print(json.dumps({"model": args.model, **counts}))


if __name__ == "__main__":
    main()
