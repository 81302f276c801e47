"""Installs the harnesses from npm."""

import json
import subprocess
from pathlib import Path

VERSIONS = {
    "@ai-sdk/openai": "4.0.133",
    "@anthropic-ai/claude-code": "2.1.358",
    "@earendil-works/pi-coding-agent": "1.10.0",
    "@openai/codex": "0.177.4",
    "ai": "7.1.5",
    "opencode-ai": "1.19.5",
    "zod": "4.6.7",
}

# These put their native binaries in place with an install script.
SCRIPTS = {"@anthropic-ai/claude-code": True, "opencode-ai": True}


def install(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    manifest = {"private": True, "dependencies": VERSIONS, "allowScripts": SCRIPTS}
    (folder / "package.json").write_text(json.dumps(manifest))
    subprocess.run(["npm", "install", "--no-audit", "--no-fund", "--loglevel=error"], cwd=folder, check=True)


def version(folder: Path, package: str) -> str:
    return str(json.loads((folder / "node_modules" / package / "package.json").read_text())["version"])
