"""Requests recorded from real harnesses, in the folder that HARNESS_REQUESTS names: one JSON object
a line.

They run on a tiny checkpoint, or on the model that HARNESS_MODEL names: on one server, and on two
behind vllm-router.
"""

import json
import os
import urllib.request
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import pytest
from processes import TINY, reflexd, router

MODEL = os.environ.get("HARNESS_MODEL", TINY / "llama")
FOLDER = Path(os.environ["HARNESS_REQUESTS"])
RECORDINGS = sorted(FOLDER.glob("*.jsonl"), key=lambda path: path.stem)
assert RECORDINGS, "HARNESS_REQUESTS holds no recordings"


def send(server, request):
    """Returns the prompt's tokens, and how many of them were cached."""
    body = json.dumps(request["body"]).encode()
    with urllib.request.urlopen(
        urllib.request.Request(server.url + request["path"], body, request["headers"])
    ) as reply:
        lines = reply.read().split(b"\n")

    lines_with_usage = [line for line in lines if b'"usage":{' in line]
    last = json.loads(lines_with_usage[-1].removeprefix(b"data: "))
    usage = last.get("response", last)["usage"]
    name = "input_tokens" if "input_tokens" in usage else "prompt_tokens"
    return usage[name], usage[f"{name}_details"]["cached_tokens"]


@pytest.fixture(scope="module", params=[1, 2], ids=["alone", "routed"])
def usages(request, tmp_path_factory):
    flags = ["--max-output-tokens", 8, "--context", 65536, "--cache-dir", tmp_path_factory.mktemp("cache")]
    with ExitStack() as stack:
        replicas = [stack.enter_context(reflexd(MODEL, *flags, "--restore", "always")) for _ in range(request.param)]
        server = stack.enter_context(router(replicas)) if len(replicas) > 1 else replicas[0]
        requests = {path.stem: list(map(json.loads, path.read_text().splitlines())) for path in RECORDINGS}
        return {name: [send(server, each) for each in own] for name, own in requests.items()}


@pytest.mark.parametrize("name", [path.stem for path in RECORDINGS])
def test_each_follow_up_reuses_the_request_before(usages, name):
    # OpenCode first asks for a title, in a conversation of its own.
    conversation = usages[name][1:] if name == "opencode" else usages[name]
    shares = [cached / before for (before, _), (_, cached) in pairwise(conversation)]
    first_prompt_tokens, _ = conversation[0]
    print(f"{name}: first prompt {first_prompt_tokens} tokens, least reuse {min(shares):.1%}")
    assert len(shares) >= 3
    assert min(shares) >= 0.95


def test_codex_in_another_project_reuses_most_of_the_first_prompt(usages):
    prompt_tokens, _ = usages["codex"][0]
    _, cached_elsewhere = usages["codex-other-project"][0]
    share = cached_elsewhere / prompt_tokens
    print(f"across projects {share:.1%}")
    assert share >= 0.9
