"""SmolLM2-135M-Instruct against what `transformers` computes in 32 bits; see
models/make_references.py.
"""

import json
from pathlib import Path

import openai

EXPECTED = json.loads((Path(__file__).parents[2] / "models/smollm2-135m.expected.json").read_text())


def differences_from_transformers(client):
    # The client's types have no room for the null that stands for the first token's score.
    lenient = openai.OpenAI(base_url=client.base_url, api_key="unused")
    reply = lenient.completions.create(model="local", prompt=EXPECTED["tokens"], max_tokens=0, echo=True, logprobs=10)
    positions = zip(reply.choices[0].logprobs.top_logprobs[1:], EXPECTED["top"], strict=True)
    errors = [abs(ours[token] - logprob) for ours, theirs in positions for token, logprob in theirs.items()]
    assert len(errors) == 5 * 2000
    return errors


def test_top_five_logprobs_at_each_of_2000_positions(client):
    errors = differences_from_transformers(client)
    print(f"largest difference {max(errors):.4f}, mean {sum(errors) / len(errors):.5f}")
    assert max(errors) <= 0.02


def test_a_conversation_has_the_same_tokens_and_reply(client):
    reply = client.chat.completions.create(model="local", messages=EXPECTED["messages"], temperature=0, max_tokens=24)
    assert reply.choices[0].message.content == EXPECTED["reply_text"]
    assert reply.usage.prompt_tokens == len(EXPECTED["prompt"])
    assert reply.usage.completion_tokens == len(EXPECTED["reply"])


def test_the_emulated_gpu_completes_a_prompt_as_the_cpu_does(client, serve):
    def complete(api):
        reply = api.completions.create(model="local", prompt="The capital of France is", max_tokens=12, temperature=0)
        return reply.choices[0].text

    emulator = Path(__file__).parents[2] / "kernels/emulator/run"
    expected = complete(client)
    assert expected.strip()
    with serve("HuggingFaceTB/SmolLM2-135M-Instruct", launcher=[emulator], device="cuda") as gpu:
        assert complete(gpu) == expected


def test_input_tokens_are_those_that_a_response_reads(client):
    first = client.responses.create(model="local", input="Hello", max_output_tokens=2)
    request = {"model": "local", "input": "Go on.", "instructions": "Be brief.", "previous_response_id": first.id}
    counted = client.responses.input_tokens.count(**request)
    assert counted.input_tokens == client.responses.create(**request, max_output_tokens=1).usage.input_tokens
