"""Run the Pi coding agent on a task, in a sandbox that holds only a throwaway folder."""

import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from config_tasks import Task

# Pi's prompt names its folders. They are the same in every run, so that the server's cache holds the prompt.
HOME = "/home/user"
PROJECT = "project"
NODE = "/opt/node/bin/node"
NODE_MODULES = "/opt/node_modules"
PROGRAM = "@earendil-works/pi-coding-agent/dist/bundle/cli.js"

TOOLS = "read,edit,write"
CONTEXT = 8192
MAX_REPLY_TOKENS = 160
# A small model can repeat a failing call for ever. Unlike seconds, steps count the same on every machine.
MAX_STEPS = 4

SETTINGS = {"retry": {"enabled": False}, "compaction": {"enabled": False}}


@dataclass(frozen=True)
class Sampling:
    model: str
    temperature: float
    seed: int = 0


@dataclass(frozen=True)
class Pi:
    node: Path
    node_modules: Path

    def attempt(self, task: Task, base_url: str, sampling: Sampling) -> bool:
        """Returns whether Pi did the task and then stopped by itself."""
        with tempfile.TemporaryDirectory() as folder:
            home = Path(folder)
            project = home / PROJECT
            task.set_up(project)
            configure(home, base_url, sampling)
            flags = ["--provider", "reflexd", "--model", "local", "--tools", TOOLS]
            flags += ["--offline", "--no-session", "--mode", "json", "--print"]
            finished = run_to_the_end(self.command(home, *flags, task.prompt))
            return finished and task.is_done(project)

    def command(self, home: Path, *arguments: str) -> list[str]:
        """Pi's file tools take any path, so the sandbox shows it no other folder that it can change."""
        flags = ["--unshare-all", "--share-net", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
        flags += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
        for folder in ["/usr", "/bin", "/lib", "/lib64"]:
            flags += ["--ro-bind-try", folder, folder]
        flags += ["--ro-bind", str(self.node), NODE]
        # Some builds of Node keep their shared libraries here.
        flags += ["--ro-bind-try", str(self.node.parent.parent / "lib"), "/opt/node/lib"]
        flags += ["--ro-bind", str(self.node_modules), NODE_MODULES]
        flags += ["--bind", str(home), HOME, "--chdir", f"{HOME}/{PROJECT}"]
        flags += ["--clearenv", "--setenv", "HOME", HOME, "--setenv", "PI_TELEMETRY", "0"]
        return ["bwrap", *flags, NODE, f"{NODE_MODULES}/{PROGRAM}", *arguments]


def find_pi() -> Pi:
    """Exits with the cause and the cure unless Pi starts in the sandbox."""
    locate("bwrap", "install bubblewrap")
    node = locate("node", "install Node 22 or later")
    program = locate("pi", "run `npm install -g @earendil-works/pi-coding-agent`")
    if not program.match(PROGRAM):
        sys.exit(f"`pi` is {program}, and not npm's {PROGRAM}")
    pi = Pi(node, node_modules=program.parents[len(Path(PROGRAM).parts) - 1])
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        (home / PROJECT).mkdir()
        trial = subprocess.run(pi.command(home, "--version"), capture_output=True, text=True)
    if trial.returncode != 0:
        sys.exit(f"Pi does not start in the sandbox. It needs Node 22 or later and user namespaces:\n{trial.stderr}")
    return pi


def locate(program: str, cure: str) -> Path:
    path = shutil.which(program)
    if path is None:
        sys.exit(f"`{program}` is not on the PATH: {cure}")
    return Path(path).resolve()


def configure(home: Path, base_url: str, sampling: Sampling) -> None:
    model = {
        "id": "local",
        "contextWindow": CONTEXT,
        "maxTokens": MAX_REPLY_TOKENS,
        # Pi writes the model's id into its prompt. Naming the adapter here gives it the very prompt that the base gets.
        "samplingParams": {"model": sampling.model, "temperature": sampling.temperature, "seed": sampling.seed},
    }
    provider = {"baseUrl": base_url, "api": "openai-completions", "apiKey": "unused", "models": [model]}
    folder = home / ".pi/agent"
    folder.mkdir(parents=True)
    (folder / "models.json").write_text(json.dumps({"providers": {"reflexd": provider}}))
    (folder / "settings.json").write_text(json.dumps(SETTINGS))


def run_to_the_end(command: list[str]) -> bool:
    """Returns whether the model gave a final answer within the limits. A fault of Pi or the server is an error."""
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors) as process,
    ):
        assert process.stdout is not None
        events = map(json.loads, process.stdout)
        replies = (event["message"] for event in events if event["type"] == "turn_end")
        try:
            for step, reply in enumerate(replies, start=1):
                reason = reply["stopReason"]
                if reason == "error":
                    sys.exit(f"a request of Pi's failed: {reply['errorMessage']}")
                if reason != "toolUse" or step == MAX_STEPS:
                    return bool(reason == "stop")
            status = process.wait()
            errors.seek(0)
            sys.exit(f"Pi ended with status {status} and no answer:\n{errors.read()}")
        finally:
            process.kill()
            # Pi outlives the sandbox's first process by a moment. Its output closes once it has ended.
            process.stdout.read()
