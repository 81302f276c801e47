"""Granite 4 and SmolLM3 against what `transformers` computes in 32 bits; see
models/make_references.py.
"""

import json
from pathlib import Path

import openai
import pytest

GRANITE = pytest.param(("ibm-granite/granite-4.0-350m", "granite-4.0-350m"), id="granite")
SMOLLM3 = pytest.param(("HuggingFaceTB/SmolLM3-3B", "smollm3-3b"), id="smollm3", marks=pytest.mark.large)
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


@pytest.fixture(scope="module", params=[GRANITE, SMOLLM3])
def model(request):
    return request.param


@pytest.fixture(scope="module")
def api(model, serve):
    with serve(model[0], "--context", "4096") as client:
        yield client


@pytest.fixture(scope="module")
def expected(model):
    return json.loads((Path(__file__).parents[2] / f"models/{model[1]}.expected.json").read_text())


def test_top_five_logprobs_at_each_of_600_positions(api, expected):
    # The client's types have no room for the null that stands for the first token's score.
    lenient = openai.OpenAI(base_url=api.base_url, api_key="unused")
    reply = lenient.completions.create(model="local", prompt=expected["tokens"], max_tokens=0, echo=True, logprobs=20)
    positions = zip(reply.choices[0].logprobs.top_logprobs[1:], expected["top"], strict=True)
    errors = [abs(ours[token] - logprob) for ours, theirs in positions for token, logprob in theirs.items()]
    print(f"largest difference {max(errors):.4f}, mean {sum(errors) / len(errors):.5f}")
    assert len(errors) == 5 * 600
    assert max(errors) <= 0.02


def test_a_conversation_has_the_same_reply(api, expected):
    # SmolLM3's template writes today's date, so the prompt is given as the tokens that
    # `transformers` saw.
    reply = api.completions.create(model="local", prompt=expected["prompt"], temperature=0, max_tokens=24)
    assert reply.choices[0].text == expected["reply_text"]


def test_a_tool_is_called_unforced_and_its_result_is_used(api):
    settings = {"model": "local", "tools": [WEATHER], "temperature": 0, "max_tokens": 80, "reasoning_effort": "none"}
    messages = [{"role": "user", "content": "What is the weather in Lisbon?"}]
    choice = api.chat.completions.create(messages=messages, **settings).choices[0]
    assert choice.finish_reason == "tool_calls"
    [call] = choice.message.tool_calls
    assert call.function.name == "get_weather"
    assert json.loads(call.function.arguments) == {"city": "Lisbon"}

    messages.append(choice.message.model_dump(exclude_none=True))
    messages.append({"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23, "sky": "clear"}'})
    answer = api.chat.completions.create(messages=messages, **settings).choices[0].message
    assert "23" in answer.content
