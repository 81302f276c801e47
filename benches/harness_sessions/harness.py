"""What the harnesses have in common: their setups in the docs, their workspace and the task."""

import os
import re
import subprocess
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import project
from .script import Purpose, Reply, Script

DOCS = Path(__file__).parents[2] / "docs" / "harnesses.md"
DOCUMENTED_URL = "http://127.0.0.1:8080"
RUN_LIMIT_S = 600

PROMPTS = ["Fix the failing check, and look at the screenshot.", "Now read the chapters."]


def documented_block(heading: str) -> str:
    """Returns the first code block under a heading of the docs."""
    section = DOCS.read_text().partition(f"# {heading}\n")[2]
    return str(re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[0])


def documented_context() -> int:
    return int(re.findall(r"--context (\d+)", documented_block("By hand"))[0])


@dataclass
class Workspace:
    folder: Path
    packages: Path
    url: str
    model: str = "auto"

    @property
    def home(self) -> Path:
        return self.folder / "home"

    @property
    def project(self) -> Path:
        return self.folder / "project"

    def create(self) -> None:
        self.home.mkdir(parents=True)
        (self.folder / "tmp").mkdir()
        project.create(self.project)

    def setup(self, heading: str) -> str:
        """Returns a setup from the docs, with this server's address and model."""
        return re.sub(r"\blocal\b", self.model, documented_block(heading).replace(DOCUMENTED_URL, self.url))

    def run(self, command: list[str], variables: dict[str, str], stdin: str = "") -> subprocess.CompletedProcess[str]:
        """Runs a harness with none of the user's settings or keys."""
        environment = {
            "PATH": f"{self.packages / 'node_modules' / '.bin'}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.home),
            "TMPDIR": str(self.folder / "tmp"),
            "LANG": "C.UTF-8",
            "DO_NOT_TRACK": "1",
        }
        finished = subprocess.run(
            command,
            cwd=self.project,
            env=environment | variables,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=RUN_LIMIT_S,
        )
        with (self.folder / "harness.log").open("a") as log:
            log.write(finished.stdout + finished.stderr)
        return finished


class Harness(ABC):
    name: str
    package: str
    provider: str

    @abstractmethod
    def run(self, workspace: Workspace) -> list[str]:
        """Sends each of `PROMPTS` in one conversation, and returns the errors that the harness reports."""

    @abstractmethod
    def purpose(self, body: dict[str, Any]) -> Purpose: ...

    @abstractmethod
    def read(self, path: str) -> tuple[str, dict[str, Any]]:
        """Returns the tool and arguments that read a text file."""

    @abstractmethod
    def shell(self, command: str) -> tuple[str, dict[str, Any]]: ...

    @abstractmethod
    def fix(self) -> Reply: ...

    def view(self, path: str) -> tuple[str, dict[str, Any]]:
        return self.read(path)

    def tool_searches(self) -> list[Reply]:
        return []

    def documents(self) -> list[Reply]:
        return []

    def script(self) -> Script:
        """An image keeps the turns upstream until the next prompt, so each prompt uses both models."""
        chapters = [
            Reply(f"I will read chapter {n}.", *self.read(project.chapter_path(n)), project.chapter_evidence(n))
            for n in range(project.CHAPTERS)
        ]
        opening = [
            Reply("I will run the check.", *self.shell(project.TEST_COMMAND), project.TEST_FAILS),
            Reply("I will read the source.", *self.read("cart.py"), project.BUG),
            self.fix(),
            *self.tool_searches(),
            Reply("I will look at a screenshot.", *self.view("before.png"), project.PNG_EVIDENCE),
            *self.documents(),
            Reply("I will run the check again.", *self.shell(project.TEST_COMMAND), project.TEST_PASSES),
            *chapters[:5],
            Reply("The check passes now."),
        ]
        closing = [
            *chapters[5:8],
            Reply("I will look at another screenshot.", *self.view("after.png"), project.PNG_EVIDENCE),
            *chapters[8:10],
            Reply("I have read enough."),
        ]
        return Script(opening, chapters[10:], closing)


def exit_errors(finished: subprocess.CompletedProcess[str]) -> list[str]:
    if finished.returncode == 0:
        return []
    return [f"the harness exited with {finished.returncode}: {finished.stderr[-300:]}"]
