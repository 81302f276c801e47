"""Measures `reflexd improve` on the tasks of `office.py`, beside the plain harness, GEPA and just-in-time playbooks.

Each method learns from the split's past tasks, and the one served model is both the agent and the one that reflects.
Each then gets the new tasks, whose runs are never scored and are deleted at once. GEPA needs `pip install gepa==0.1.4`.

    python benches/improve.py held-out -- HuggingFaceTB/SmolLM3-3B --quant q8_0 --context 8192 --kv-memory 3GiB
"""

import argparse
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import office
from office import Task
from office_case import attempt
from recall import ENCODER, IN_FLIGHT, ROOT, Arm, Attempt, describe, fetch, paired_gain, run_arm
from server import Server, running

TASK = "/v1/tasks/office"

# Just-in-time playbooks first fill their bank on this many of the past tasks.
BANK_TASKS = 50

# The second has the place of a playbook, and the minibatch of a round of `improve`.
GEPA_ARMS = [("GEPA as it comes", "system", 3), ("GEPA like improve", "preface", 24)]


def url_of(server: Server, playbook: str) -> str:
    return f"{server.url}/tasks/office/playbooks/{playbook}/v1"


def test(server: Server, name: str, tasks: list[Task], playbook: str = "plain", **texts: str) -> Arm:
    def try_task(number: int) -> Attempt:
        verdict, reply = attempt(url_of(server, playbook), tasks[number], **texts)
        if reply["reflexd"].get("playbook_skipped"):
            print(f"a run went without its instructions: {reply['reflexd']['playbook_skipped']}")
        return Attempt(verdict.reward, reply)

    last_row = fetch(server, "/v1/journal?limit=1")["data"]
    arm = run_arm(server, name, len(tasks), try_task)
    rows = fetch(server, "/v1/journal?limit=1000")["data"]
    arm.curations = [row for row in rows if row["reason"] == "playbook" and all(is_later(row, it) for it in last_row)]
    print(describe(arm, tasks), flush=True)
    return arm


def is_later(row: Any, other: Any) -> bool:
    return bool(row["number"] > other["number"])


def improve(server: Server, arguments: argparse.Namespace, past_tasks: list[Task]) -> tuple[str, int]:
    """Returns the playbook that has entered the live test, or `plain`, and the rollouts that it took."""
    case = shlex.join([sys.executable, str(ROOT / "benches/office_case.py"), arguments.split])
    with tempfile.TemporaryDirectory() as folder:
        cases = Path(folder, "cases.txt")
        cases.write_text("\n".join(task.request for task in past_tasks))
        command = [arguments.reflexd, "improve", "office", "--url", server.url, "--eval", case, "--cases", cases]
        command += [
            "--rounds",
            arguments.rounds,
            "--jobs",
            IN_FLIGHT,
            "--html",
            arguments.html or f"{folder}/report.html",
        ]
        report = subprocess.check_output(list(map(str, command)), text=True)
    print(report, flush=True)
    entered = [each["name"] for each in fetch(server, TASK)["candidates"] if each["status"] == "candidate"]
    rollouts = re.findall(r"([\d,]+) rollouts", report)[-1]
    return (entered[0] if entered else "plain"), int(rollouts.replace(",", ""))


def fill_bank(server: Server, fixed: str, past_tasks: list[Task]) -> None:
    """The fixed playbook is the first winner in the bank. Only runs that were drawn can join it, so both are pinned."""
    server.post(f"{TASK}/pin", playbook=fixed)
    server.post(f"{TASK}/playbooks", name="own", just_in_time=True)
    server.post(f"{TASK}/pin", playbook="own")

    def gain_experience(task: Task) -> None:
        verdict, reply = attempt(f"{server.url}/tasks/office/v1", task)
        server.post("/v1/feedback", run=reply["reflexd"]["run"], reward=verdict.reward, note=verdict.note)

    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        list(pool.map(gain_experience, past_tasks[:BANK_TASKS]))


def measure(server: Server, arguments: argparse.Namespace) -> None:
    past_tasks, tasks = office.split(arguments.split)
    best, rollouts = improve(server, arguments, past_tasks)
    plain = test(server, "plain harness", tasks)
    fixed = test(server, "improve", tasks, playbook=best)
    print(paired_gain(fixed, plain), flush=True)

    fill_bank(server, best, past_tasks)
    own = test(server, "just in time", tasks, playbook="own")
    print(paired_gain(own, fixed), flush=True)

    if arguments.without_gepa:
        return
    from office_gepa import tune

    for name, place, minibatch in GEPA_ARMS:
        texts, used = tune(server, past_tasks, rollouts, place, minibatch, IN_FLIGHT)
        print(f"In {used} rollouts, {name} has written:\n{texts[place]}")
        tuned = test(server, name, tasks, **texts)
        print(paired_gain(tuned, plain), paired_gain(fixed, tuned), sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("split", choices=list(office.NEW_TASKS))
    parser.add_argument("flags", nargs="*", help="more arguments for `reflexd serve`, such as a model")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--without-gepa", action="store_true")
    parser.add_argument("--html", help="where to keep the report of improve")
    parser.add_argument("--reflexd", default=ROOT / "target/release/reflexd")
    arguments = parser.parse_intermixed_args()
    flags = ["--store-trajectories", "--encoder-model", ENCODER, "--disk-cache", "0"]
    with running(arguments.reflexd, "serve", *flags, *arguments.flags, limit_s=4 * 3600) as server:
        measure(server, arguments)


if __name__ == "__main__":
    main()
