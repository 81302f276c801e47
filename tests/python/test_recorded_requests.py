"""Requests recorded from real harnesses, in the folder that HARNESS_REQUESTS names: one JSON object a line.

They run on a tiny checkpoint, or on the model that HARNESS_MODEL names.
"""

import json
import os
import urllib.request
from itertools import pairwise
from pathlib import Path

import pytest

MODEL = os.environ.get("HARNESS_MODEL", Path(__file__).parents[2] / "models/tiny/llama")
FOLDER = Path(os.environ["HARNESS_REQUESTS"])
RECORDINGS = sorted(FOLDER.glob("*.jsonl"), key=lambda path: path.stem)
assert RECORDINGS, "HARNESS_REQUESTS holds no recordings"


def send(client, request):
    """Returns the prompt's tokens, and how many of them were cached."""
    url = str(client.base_url).removesuffix("/v1/") + request["path"]
    with urllib.request.urlopen(
        urllib.request.Request(url, json.dumps(request["body"]).encode(), request["headers"])
    ) as reply:
        last = json.loads(
            [line for line in reply.read().split(b"\n") if b'"usage":{' in line][-1].removeprefix(b"data: ")
        )
    usage = last.get("response", last)["usage"]
    name = "input_tokens" if "input_tokens" in usage else "prompt_tokens"
    return usage[name], usage[f"{name}_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def usages(serve):
    with serve(MODEL, "--max-output-tokens", 8, "--context", 65536) as client:
        requests = {path.stem: list(map(json.loads, path.read_text().splitlines())) for path in RECORDINGS}
        return {name: [send(client, request) for request in own] for name, own in requests.items()}


@pytest.mark.parametrize("name", [path.stem for path in RECORDINGS])
def test_each_follow_up_reuses_the_request_before(usages, name):
    # OpenCode first asks for a title, in a conversation of its own.
    shares = [cached / before for (before, _), (_, cached) in pairwise(usages[name][name == "opencode" :])]
    print(f"{name}: first prompt {usages[name][name == 'opencode'][0]} tokens, least reuse {min(shares):.1%}")
    assert len(shares) >= 3 and min(shares) >= 0.95


def test_codex_in_another_project_reuses_most_of_the_first_prompt(usages):
    share = usages["codex-other-project"][0][1] / usages["codex"][0][0]
    print(f"across projects {share:.1%}")
    assert share >= 0.9
