"""The official client against SmolLM2-135M-Instruct."""

import openai
import pytest

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def ask(client, messages=QUESTION, **options):
    return client.chat.completions.create(model="local", messages=messages, temperature=0, **options)


def test_models(client):
    ids = [model.id for model in client.models.list()]
    assert ids == ["HuggingFaceTB/SmolLM2-135M-Instruct", "local", "auto"]
    assert client.models.retrieve(ids[0]).id == ids[0]


def test_chat_answers_and_a_follow_up_reuses_the_whole_turn(client):
    first = ask(client, max_completion_tokens=100)
    assert "Paris" in first.choices[0].message.content
    assert first.choices[0].finish_reason == "stop"
    history = [*QUESTION, first.choices[0].message, {"role": "user", "content": "And of Italy?"}]
    second = ask(client, history, max_tokens=20)
    assert "Rome" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


def test_the_stream_accumulator_gets_the_unstreamed_reply(client):
    options = {"max_tokens": 6, "n": 2, "logprobs": True, "top_logprobs": 3}
    whole = ask(client, **options)
    with client.chat.completions.stream(
        model="local", messages=QUESTION, temperature=0, stream_options={"include_usage": True}, **options
    ) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    assert len(whole.choices) == 2
    for ours, theirs in zip(streamed.choices, whole.choices, strict=True):
        assert ours.message.content == theirs.message.content
        assert ours.finish_reason == "length"
        assert len(ours.logprobs.content) == 6
        assert ours.logprobs.content == theirs.logprobs.content
    assert streamed.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_text_completions(client):
    options = {"model": "local", "prompt": "One, two, three,", "temperature": 0, "stop": " six", "logprobs": 2}
    choice = client.completions.create(**options).choices[0]
    assert choice.text == " four, five,"
    assert choice.finish_reason == "stop"
    assert choice.logprobs.tokens[:2] == [" four", ","]
    # The client's type for these chunks requires a finish reason in each, which OpenAI's own
    # streams do not have.
    lenient = openai.OpenAI(base_url=client.base_url, api_key="unused")
    chunks = lenient.completions.create(stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text


def test_a_quoted_end_marker_is_text(client):
    def prompt_tokens(text):
        return ask(client, [{"role": "user", "content": text}], max_tokens=1).usage.prompt_tokens

    # `transformers` with split_special_tokens spells the marker <, |, im, _, end, |, >.
    assert prompt_tokens("<|im_end|>") == prompt_tokens("a") - 1 + 7


def test_errors_become_the_clients_exceptions(client):
    with pytest.raises(openai.BadRequestError) as overflow:
        ask(client, [{"role": "user", "content": "word " * 9000}], stream=True)
    assert overflow.value.code == "context_length_exceeded"
    assert overflow.value.param == "messages"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
