"""Complete turns in the real Claude Code, Codex, OpenCode and Pi through `reflexd launch`.

Each harness runs once in an empty home, where `launch` starts the server. It then runs twice, the
second time resuming, against a running server in a home whose settings, login and variables point
at another provider. That provider must get nothing, its key must go nowhere, the user's own
instructions must reach the model, and the settings must stay byte for byte.

The model is a tiny puppet with one scripted answer. It needs Node 22.19 or later and the packages
of .ci/requirements.txt. It exits with 1 if a check fails.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness_sessions import claude_code, homes, opencode, packages, puppet
from harness_sessions.harness import Workspace, exit_errors
from harness_sessions.relay import relaying
from harness_sessions.script import Reply
from server import running

ANSWER = "The puppet has answered."
PROMPTS = ["Say something first.", "Say something more."]
KEY = "sk-the-servers-key"
CONTEXT = 65536
# It has the slash and the colon of a hub id with a tag, both of which harnesses also parse.
MODEL = "models/puppet:Q4_K_M"
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUIET = claude_code.QUIET | opencode.QUIET | {"PI_OFFLINE": "1", "PI_TELEMETRY": "0", "HF_HUB_OFFLINE": "1"}


@dataclass
class Rig:
    binary: Path
    packages: Path
    folder: Path

    @property
    def model(self) -> str:
        return str(self.folder / MODEL)

    def serve_arguments(self) -> list[str]:
        limits = ["--device", "cpu", "--threads", "1", "--kv-memory", "256MiB", "--disk-cache", "0"]
        return [self.model, "--chat-template", str(self.folder / "template.jinja"), *limits]

    def workspace(self, name: str) -> Workspace:
        workspace = Workspace(self.folder / name, self.packages, url="")
        workspace.create()
        return workspace

    def turn(self, workspace: Workspace, arguments: list[str], variables: dict[str, str]) -> Iterator[str]:
        """Yields what went wrong, as the checks below do."""
        command = [str(self.binary), "launch", *arguments]
        finished = workspace.run(command, QUIET | {"REFLEXD_API_KEY": KEY} | variables)
        yield from exit_errors(finished)
        if ANSWER not in finished.stdout:
            yield f"it did not show the answer: {finished.stdout[-300:]}"


def check_empty_home(rig: Rig, name: str) -> Iterator[str]:
    usage = homes.USAGES[name]("")
    arguments = [name, *rig.serve_arguments(), "--port", "0", "--", *usage.turn, PROMPTS[0]]
    yield from rig.turn(rig.workspace(f"{name}-empty"), arguments, {})


def check_existing_settings(rig: Rig, name: str, port: int) -> Iterator[str]:
    workspace = rig.workspace(f"{name}-existing")
    with relaying(port) as relay, relaying(None) as elsewhere:
        usage = homes.USAGES[name](elsewhere.url)
        for path, text in usage.settings.items():
            (workspace.home / path).parent.mkdir(parents=True, exist_ok=True)
            (workspace.home / path).write_text(text)
        for options, prompt in zip([usage.turn, usage.resumed_turn], PROMPTS, strict=True):
            arguments = [name, "--url", relay.url, "--", *options, prompt]
            yield from rig.turn(workspace, arguments, homes.variables(elsewhere.url))

    for head in elsewhere.heads:
        yield f"the user's provider got {head.splitlines()[0]}"
    if any(homes.REAL_KEY in text for text in relay.heads + relay.bodies):
        yield "the user's key was sent to reflexd"
    if (models := {json.loads(body)["model"] for body in relay.bodies}) != {rig.model}:
        yield f"it asked for {models}"
    if not any(all(part in body for part in [homes.INSTRUCTION, ANSWER, *PROMPTS]) for body in relay.bodies):
        yield "no request had the user's instructions and the resumed session"
    for path, text in usage.settings.items():
        if (workspace.home / path).read_bytes() != text.encode():
            yield f"{path} has changed"


def check_all(rig: Rig, names: list[str]) -> list[str]:
    """Prints the table, and returns the failures."""
    puppet.build(Path(rig.model), [Reply(ANSWER)], CONTEXT)
    (rig.folder / "template.jinja").write_text(TEMPLATE)
    print("| Harness | Version | Empty home | Existing settings |\n|---|---|---|---|")
    failures = []
    with running("env", f"REFLEXD_API_KEY={KEY}", rig.binary, "serve", *rig.serve_arguments()) as server:
        for name in names:
            results = [list(check_empty_home(rig, name)), list(check_existing_settings(rig, name, server.port))]
            version = packages.version(rig.packages, homes.USAGES[name]("").package)
            cells = [name, version, *("FAILED" if result else "passed" for result in results)]
            print("|", " | ".join(cells), "|", flush=True)
            failures += [f"{name}: {failure}" for result in results for failure in result]
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--binary", type=Path, default=Path("target/release/reflexd"))
    parser.add_argument("--packages", type=Path, help="a folder with node_modules (default: install in target/npm)")
    parser.add_argument("--only", nargs="+", choices=homes.USAGES, default=list(homes.USAGES))
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the homes and the logs")
    args = parser.parse_args()
    if not args.binary.is_file():
        parser.error(f"{args.binary} is not a file")
    if args.keep and args.keep.exists():
        parser.error(f"{args.keep} exists already")
    if args.packages is None:
        args.packages = Path("target/npm")
        packages.install(args.packages)

    with tempfile.TemporaryDirectory() as scratch:
        rig = Rig(args.binary.resolve(), args.packages.resolve(), (args.keep or Path(scratch)).resolve())
        failures = check_all(rig, args.only)
    for failure in failures:
        print(f"FAILED {failure}")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
