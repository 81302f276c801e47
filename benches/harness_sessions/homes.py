"""For each harness: how to run one turn, and the home of a user who has another provider."""

import json
from dataclasses import dataclass

REAL_KEY = "sk-the-users-real-key"
INSTRUCTION = "Always indent with three spaces."


@dataclass
class Usage:
    package: str
    turn: list[str]
    resumed_turn: list[str]
    settings: dict[str, str]


def variables(elsewhere: str) -> dict[str, str]:
    return {
        "ANTHROPIC_API_KEY": REAL_KEY,
        "ANTHROPIC_BASE_URL": elsewhere,
        "ANTHROPIC_MODEL": "opus",
        "OPENAI_API_KEY": REAL_KEY,
        "OPENAI_BASE_URL": elsewhere,
        "HTTP_PROXY": elsewhere,
    }


def claude(elsewhere: str) -> Usage:
    settings = {
        "model": "opus",
        "apiKeyHelper": f"echo {REAL_KEY}",
        "env": {
            "ANTHROPIC_BASE_URL": elsewhere,
            "ANTHROPIC_AUTH_TOKEN": REAL_KEY,
            "ANTHROPIC_CUSTOM_HEADERS": f"x-gateway: {REAL_KEY}",
            "CLAUDE_CODE_USE_BEDROCK": "1",
            "CLAUDE_CODE_SKIP_BEDROCK_AUTH": "1",
            "ANTHROPIC_BEDROCK_BASE_URL": elsewhere,
        },
    }
    login = {"accessToken": REAL_KEY, "refreshToken": REAL_KEY, "expiresAt": 4 * 10**12, "scopes": ["user:inference"]}
    files = {
        ".claude/settings.json": json.dumps(settings),
        ".claude/.credentials.json": json.dumps({"claudeAiOauth": login}),
        ".claude/CLAUDE.md": INSTRUCTION,
    }
    return Usage("@anthropic-ai/claude-code", ["--print"], ["--print", "--continue"], files)


def codex(elsewhere: str) -> Usage:
    settings = f"""model = "gpt-5.5"
model_provider = "reflexd"

[model_providers.reflexd]
name = "An older setup"
base_url = "{elsewhere}/v1"
http_headers = {{ x-gateway = "{REAL_KEY}" }}
"""
    files = {
        ".codex/config.toml": settings,
        ".codex/auth.json": json.dumps({"OPENAI_API_KEY": REAL_KEY}),
        ".codex/AGENTS.md": INSTRUCTION,
    }
    # Codex has no variables for these. They also show that a user's `-c` does not displace ours.
    quiet = ["analytics.enabled", "check_for_update_on_startup", "features.apps", "features.plugins"]
    options = ["--skip-git-repo-check", *(f"--config={key}=false" for key in quiet)]
    return Usage("@openai/codex", ["exec", *options], ["exec", "resume", "--last", *options], files)


def opencode(elsewhere: str) -> Usage:
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": elsewhere}, "models": {"other": {}}}
    settings = {
        "$schema": "https://opencode.ai/config.json",
        "model": "reflexd/other",
        "small_model": "reflexd/other",
        "enabled_providers": ["reflexd"],
        "agent": {"build": {"model": "reflexd/other"}},
        "provider": {"reflexd": provider},
    }
    files = {
        ".config/opencode/opencode.json": json.dumps(settings),
        ".local/share/opencode/auth.json": json.dumps({"reflexd": {"type": "api", "key": REAL_KEY}}),
        ".config/opencode/AGENTS.md": INSTRUCTION,
    }
    return Usage("opencode-ai", ["run"], ["run", "--continue"], files)


def pi(elsewhere: str) -> Usage:
    provider = {"baseUrl": elsewhere, "api": "openai-completions", "apiKey": REAL_KEY, "models": [{"id": "other"}]}
    files = {
        ".pi/agent/settings.json": json.dumps({"defaultProvider": "reflexd", "defaultModel": "other"}),
        ".pi/agent/models.json": json.dumps({"providers": {"reflexd": provider}}),
        ".pi/agent/auth.json": json.dumps({"reflexd": {"type": "api_key", "key": REAL_KEY}}),
        ".pi/agent/AGENTS.md": INSTRUCTION,
    }
    return Usage("@earendil-works/pi-coding-agent", ["--print"], ["--print", "--continue"], files)


USAGES = {"claude": claude, "codex": codex, "opencode": opencode, "pi": pi}
