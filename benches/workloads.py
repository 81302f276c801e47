"""Workloads that several benchmarks give a running server."""

import json
import math
import statistics
import subprocess
import sys
from pathlib import Path

from server import Server

PERPLEXITY_WINDOW = 2048
PERPLEXITY_WINDOWS = 2


def replay(script: Path, server: Server, agents: int = 8, turns: int = 4) -> dict[str, float]:
    command = [sys.executable, script, "--port", server.port, "--agents", agents, "--turns", turns]
    result = json.loads(subprocess.check_output(list(map(str, command))))
    return {name: result[name] for name in ["wall_s", "prompt_tokens", "computed_prompt_tokens"]}


def perplexity(server: Server, tokens: list[int]) -> float:
    """Scores the second half of each window, as llama-perplexity does."""
    logprobs: list[float] = []
    for start in range(0, PERPLEXITY_WINDOWS * PERPLEXITY_WINDOW, PERPLEXITY_WINDOW):
        reply = server.complete(prompt=tokens[start : start + PERPLEXITY_WINDOW], max_tokens=0, echo=True, logprobs=0)
        logprobs += reply["choices"][0]["logprobs"]["token_logprobs"][PERPLEXITY_WINDOW // 2 + 1 :]
    return math.exp(-statistics.fmean(logprobs))
