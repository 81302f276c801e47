"""Granite 4.0 350M fills in what llama.cpp does; see models/make_infill_references.py."""

import json
from pathlib import Path

import pytest

CASES = json.loads((Path(__file__).parents[2] / "models/infill.expected.json").read_text())


@pytest.fixture(scope="module")
def api(serve):
    with serve("ibm-granite/granite-4.0-350m", "--context", "4096") as client:
        yield client


@pytest.mark.parametrize("case", CASES)
def test_infill_writes_the_same_middle(api, case):
    reply = api.post(str(api.base_url).removesuffix("v1/") + "infill", body=case["request"], cast_to=object)
    assert {name: reply[name] for name in case["reply"]} == case["reply"]


def test_a_completion_with_a_suffix_does_too(api):
    request, expected = CASES[0]["request"], CASES[0]["reply"]
    reply = api.completions.create(
        model="local", prompt=request["input_prefix"], suffix=request["input_suffix"], max_tokens=24, temperature=0
    )
    assert reply.choices[0].text == expected["content"]
