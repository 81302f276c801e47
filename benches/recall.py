"""Measures what recall adds on the tasks of `office.py`, beside no memory and beside pasting the nearest raw run.

The model first tries the split's past tasks without a memory, and each run is scored with its note. Each arm then gets
the new tasks. Their runs are never scored and are deleted at once, so none can draw on another.

    python benches/recall.py held-out -- --threads 1
"""

import argparse
import json
import math
import statistics
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import office
from office import Task
from server import Server, running

ROOT = Path(__file__).parents[1]
ENCODER = "ibm-granite/granite-embedding-small-english-r2"
IN_FLIGHT = 25
Z_95 = 1.96


@dataclass
class Attempt:
    reward: int
    reply: Any

    @property
    def run(self) -> str:
        return str(self.reply["reflexd"]["run"])

    @property
    def recalled(self) -> list[str]:
        return list(self.reply["reflexd"]["recall"]["runs"])


@dataclass
class Arm:
    name: str
    attempts: list[Attempt]
    seconds: float
    # The ledger's rows for the curator's work.
    curations: list[Any]


def fetch(server: Server, path: str, method: str = "GET") -> Any:
    with urllib.request.urlopen(urllib.request.Request(server.url + path, method=method)) as response:
        return json.load(response)


def attempt(server: Server, task: Task, text: str, recall: bool = False, salt: str = "") -> Attempt:
    """An arm with a salt of its own gets nothing from the cache that another has computed."""
    reply = server.post(
        "/v1/chat/completions",
        model="local",
        messages=[{"role": "system", "content": office.SYSTEM}, {"role": "user", "content": text}],
        tools=office.TOOLS,
        temperature=0,
        max_tokens=96,
        cache_salt=salt,
        reflexd={"task": "office", "recall": recall},
    )
    return Attempt(task.check(reply["choices"][0]["message"]).reward, reply)


def gain_experience(server: Server, task: Task) -> Attempt:
    tried = attempt(server, task, task.request)
    verdict = task.check(tried.reply["choices"][0]["message"])
    server.post("/v1/feedback", run=tried.run, reward=verdict.reward, note=verdict.note)
    return tried


def with_raw_run(server: Server, task: Task, nearest: list[str]) -> str:
    """The run comes first, since after the request the model takes it for the task."""
    if not nearest:
        return task.request
    run = fetch(server, f"/v1/runs/{nearest[0]}")
    lines = ["A similar past run, for reference:"]
    for message in run["messages"]:
        if message["role"] != "system" and message["content"]:
            lines.append(f"{message['role'].capitalize()}: {message['content']}")
        for call in message.get("tool_calls", []):
            lines.append(f"Assistant called: {call['function']['name']} {json.dumps(call['function']['arguments'])}")
    lines.append(f"Reward: {run['reward']:g}")
    if run["note"]:
        lines.append(f"Feedback: {run['note']}")
    return "\n".join(lines) + f"\n\nNew request: {task.request}"


def run_arm(server: Server, name: str, count: int, try_task: Callable[[int], Attempt]) -> Arm:
    arm = Arm(name, [], 0, [])
    for start in range(0, count, IN_FLIGHT):
        started = time.perf_counter()
        with ThreadPoolExecutor(IN_FLIGHT) as pool:
            wave = list(pool.map(try_task, range(start, min(start + IN_FLIGHT, count))))
        arm.seconds += time.perf_counter() - started
        arm.attempts += wave
        for tried in wave:
            fetch(server, f"/v1/runs/{tried.run}", "DELETE")
    return arm


def wilson(successes: int, count: int) -> str:
    centre = (successes + Z_95**2 / 2) / (count + Z_95**2)
    margin = Z_95 * math.sqrt(successes * (count - successes) / count + Z_95**2 / 4) / (count + Z_95**2)
    return f"{successes / count:.1%} ({centre - margin:.1%} to {centre + margin:.1%})"


def paired_gain(arm: Arm, baseline: Arm) -> str:
    gains = [100 * (one.reward - other.reward) for one, other in zip(arm.attempts, baseline.attempts, strict=True)]
    mean = statistics.mean(gains)
    margin = Z_95 * statistics.stdev(gains) / math.sqrt(len(gains))
    return (
        f"{arm.name} over {baseline.name}: {mean:+.1f} points ({mean - margin:+.1f} to {mean + margin:+.1f}), "
        f"{gains.count(100)} tasks won and {gains.count(-100)} lost"
    )


def describe(arm: Arm, tasks: list[Task]) -> str:
    usages = [tried.reply["usage"] for tried in arm.attempts]
    computed = sum(usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    computed += sum(row["local_input_tokens"] - row["local_cached_tokens"] for row in arm.curations)
    written = sum(usage["completion_tokens"] for usage in usages)
    written += sum(row["local_output_tokens"] for row in arm.curations)
    by_tool: dict[str, int] = {}
    for task, tried in zip(tasks, arm.attempts, strict=True):
        by_tool[task.tool] = by_tool.get(task.tool, 0) + tried.reward
    count = len(tasks)
    return (
        f"{arm.name}: {wilson(sum(by_tool.values()), count)}; for each task {computed / count:.0f} prompt tokens "
        f"computed, {written / count:.0f} written and {arm.seconds / count:.2f} s; solved {by_tool}"
    )


def measure(server: Server, split: str) -> None:
    past_tasks, tasks = office.split(split)
    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        past = list(pool.map(lambda task: gain_experience(server, task), past_tasks))
    print(f"{len(past)} past runs, of which {sum(tried.reward for tried in past)} succeeded", flush=True)

    count = len(tasks)
    recall = run_arm(server, "recall", count, lambda n: attempt(server, tasks[n], tasks[n].request, recall=True))
    recall.curations = fetch(server, f"/v1/journal?limit={count}")["data"]
    sources = {name for tried in recall.attempts for name in tried.recalled}
    if not sources <= {tried.run for tried in past}:
        raise RuntimeError("one of the new runs was recalled")
    statuses = [tried.reply["reflexd"]["recall"]["status"] for tried in recall.attempts]
    print(f"{statuses.count('briefed')} of {count} runs were briefed")
    print(describe(recall, tasks), flush=True)

    plain = run_arm(server, "no memory", count, lambda n: attempt(server, tasks[n], tasks[n].request, salt="plain"))
    print(describe(plain, tasks), flush=True)
    pasted = [with_raw_run(server, task, tried.recalled) for task, tried in zip(tasks, recall.attempts, strict=True)]
    raw = run_arm(server, "nearest raw run", count, lambda n: attempt(server, tasks[n], pasted[n], salt="raw"))
    print(describe(raw, tasks))
    for arm, baseline in [(recall, plain), (recall, raw), (raw, plain)]:
        print(paired_gain(arm, baseline))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("split", choices=list(office.NEW_TASKS))
    parser.add_argument("flags", nargs="*", help="more arguments for `reflexd serve`, such as a model")
    parser.add_argument("--reflexd", default=ROOT / "target/release/reflexd")
    arguments = parser.parse_intermixed_args()
    flags = ["--store-trajectories", "--recall-task", "office", "--encoder-model", ENCODER, "--disk-cache", "0"]
    with running(arguments.reflexd, "serve", *flags, *arguments.flags) as server:
        measure(server, arguments.split)


if __name__ == "__main__":
    main()
