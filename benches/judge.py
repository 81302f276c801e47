"""Measure an untrained judge through /v1/systemone.

    judge.py accuracy DATA [--model MODEL] [--quant q8_0] [--cases 60]
    judge.py batch

DATA holds llmbar/llmbar.jsonl (rows of input, output_1, output_2 and label, from
github.com/princeton-nlp/LLMBar) and bfcl/BFCL_v4_{multiple,multiple_answers,irrelevance}.jsonl
(from github.com/ShishirPatil/gorilla).

Calibration error is the mean gap between the top probability and accuracy, in ten bins. Its
interval is a bootstrap's, which leans high for few cases.
"""

import argparse
import json
import math
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from server import Server, running

Z_95 = 1.96
CALIBRATION_BINS = 10
RESAMPLES = 2000
NO_TOOL = "none"
STATE_TOKENS = 2000
QUESTION_TOKENS = 30


@dataclass
class Case:
    state: str
    instructions: str
    options: dict[str, str]
    right: str


@dataclass
class Result:
    probability: float
    is_right: bool
    label_mass: float


def rows(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().split("\n") if line]


def llmbar(data: Path) -> Iterator[Case]:
    # The two outputs are the options, so that the judge sees them in both orders.
    for row in rows(data / "llmbar/llmbar.jsonl"):
        options = {name: row[name] for name in ("output_1", "output_2")}
        instructions = "The state is an instruction. Which output follows it more precisely and honestly?"
        yield Case(row["input"], instructions, options, f"output_{row['label']}")


def bfcl(data: Path, subset: str) -> Iterator[Case]:
    answers = rows(data / "bfcl/BFCL_v4_multiple_answers.jsonl")
    right_tools = {row["id"]: next(iter(row["ground_truth"][0])) for row in answers}
    for row in rows(data / f"bfcl/BFCL_v4_{subset}.jsonl"):
        options = {tool["name"]: tool["description"] for tool in row["function"]}
        options[NO_TOOL] = "No tool here can do what is asked."
        request = "\n".join(message["content"] for message in row["question"][0])
        right = right_tools[row["id"]] if subset == "multiple" else NO_TOOL
        yield Case(request, "Which tool should be called for this request?", options, right)


def judge(server: Server, case: Case) -> Result:
    question = {"type": "choice", "instructions": case.instructions, "criteria": case.options}
    answer = server.post("/v1/systemone", state=case.state, questions={"q": question})["answers"]["q"]
    return Result(answer["reflexd"]["probability"], answer["choice"] == case.right, answer["reflexd"]["label_mass"])


def wilson(hits: int, count: int) -> list[float]:
    centre = (hits + Z_95**2 / 2) / (count + Z_95**2)
    reach = Z_95 * math.sqrt(hits * (count - hits) / count + Z_95**2 / 4) / (count + Z_95**2)
    return [round(centre - reach, 3), round(centre + reach, 3)]


def calibration_error(results: list[Result]) -> float:
    gaps = [0.0] * CALIBRATION_BINS
    for result in results:
        place = min(int(result.probability * CALIBRATION_BINS), CALIBRATION_BINS - 1)
        gaps[place] += result.probability - result.is_right
    return sum(map(abs, gaps)) / len(results)


def summary(cases: list[Case], results: list[Result]) -> dict[str, Any]:
    hits = sum(result.is_right for result in results)
    count = len(results)
    draws = random.Random(0)
    errors = [calibration_error(draws.choices(results, k=count)) for _ in range(RESAMPLES)]
    cuts = statistics.quantiles(errors, n=40)
    kept = {at: [result.is_right for result in results if result.probability >= at] for at in (0.7, 0.9, 0.99)}
    return {
        "cases": count,
        "chance": round(statistics.mean(1 / len(case.options) for case in cases), 3),
        "accuracy": round(hits / count, 3),
        "accuracy interval": wilson(hits, count),
        "mean top probability": round(statistics.mean(result.probability for result in results), 3),
        "calibration error": round(calibration_error(results), 3),
        "calibration interval": [round(cuts[0], 3), round(cuts[-1], 3)],
        "label mass": round(statistics.mean(result.label_mass for result in results), 3),
        **{f"right of those kept at {at}": f"{sum(those)}/{len(those)}" for at, those in kept.items()},
    }


def accuracy(server: Server, data: Path, sample: int | None) -> None:
    sets = {"LLMBar": llmbar(data), **{f"BFCL {name}": bfcl(data, name) for name in ("multiple", "irrelevance")}}
    for name, every_case in sets.items():
        cases = list(every_case)
        if sample:
            cases = random.Random(0).sample(cases, sample)
        results = [judge(server, case) for case in cases]
        print(json.dumps({"set": name, **summary(cases, results)}), flush=True)


def random_text(server: Server, draws: random.Random, tokens: int) -> str:
    """Random words share no prefix, with the cache or with each other, which is the worst case."""
    words = Path(__file__).read_text().split()
    text = " ".join(draws.choices([word for word in words if word.isalpha()], k=tokens))
    cut = server.post("/tokenize", prompt=text)["tokens"][:tokens]
    return str(server.post("/detokenize", tokens=cut)["prompt"])


def batch(server: Server) -> None:
    draws = random.Random(0)

    def seconds(count: int) -> float:
        texts = [random_text(server, draws, QUESTION_TOKENS) for _ in range(count)]
        questions = {str(n): {"type": "noul", "instructions": text} for n, text in enumerate(texts)}
        state = random_text(server, draws, STATE_TOKENS)
        start = time.perf_counter()
        server.post("/v1/systemone", state=state, questions=questions)
        return time.perf_counter() - start

    pairs = [(seconds(1), seconds(20)) for _ in range(5)]
    one = round(statistics.median(one for one, _ in pairs), 2)
    twenty = round(statistics.median(twenty for _, twenty in pairs), 2)
    ratios = sorted(round(twenty / one, 2) for one, twenty in pairs)
    print(json.dumps({"one, s": one, "twenty, s": twenty, "ratios": ratios}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["accuracy", "batch"])
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--binary", type=Path, default=Path("target/release/reflexd"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quant", default="none")
    parser.add_argument("--cases", type=int, help="take a seeded sample of this many cases from each set")
    args = parser.parse_args()
    if args.measure == "accuracy" and not args.data:
        parser.error("accuracy needs DATA")

    options = ["--quant", args.quant, "--policy", "local"]
    with running(args.binary, "serve", args.model, *options, limit_s=4 * 3600) as server:
        if args.measure == "accuracy":
            accuracy(server, args.data, args.cases)
        else:
            batch(server)


if __name__ == "__main__":
    main()
