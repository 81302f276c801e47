"""The `--eval` command of `improve.py`: one task of `office.py`, as a harness that knows only a base URL.

It prints the check's note, and exits with 0 if the task is solved.
"""

import json
import os
import sys
import urllib.request
from typing import Any

import office
from office import Task, Verdict

NO_THINKING = {"enable_thinking": False}


def attempt(base_url: str, task: Task, system: str = office.SYSTEM, preface: str = "") -> tuple[Verdict, Any]:
    """A preface stands where the server would put a playbook."""
    text = f"<playbook>\n{preface}\n</playbook>\n\n{task.request}" if preface else task.request
    body = {
        "model": "local",
        "messages": [{"role": "system", "content": system}, {"role": "user", "content": text}],
        "tools": office.TOOLS,
        "temperature": 0,
        "max_tokens": 96,
        "chat_template_kwargs": NO_THINKING,
    }
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{base_url}/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        reply = json.load(response)
    return task.check(reply["choices"][0]["message"]), reply


def main() -> None:
    past_tasks, _ = office.split(sys.argv[1])
    task = next(task for task in past_tasks if task.request == os.environ["REFLEXD_CASE"])
    verdict, _ = attempt(os.environ["OPENAI_BASE_URL"], task)
    print(verdict.note or "")
    sys.exit(0 if verdict.reward else 1)


if __name__ == "__main__":
    main()
