"""The official clients call a tool, return its result and get an answer, from
SmolLM2-135M-Instruct.

Strict validation checks each reply and event against the clients' own types, and streams go through
their accumulators.
"""

import json

import anthropic
import openai
import pydantic
import pytest

QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
RESULT = "It is sunny."
TOOL = {"name": "get_weather", "description": "Gives the weather in a city."}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
streamed_or_not = pytest.mark.parametrize("streamed", [False, True])


@pytest.fixture
def claude(client):
    url = str(client.base_url).removesuffix("/v1/")
    with anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0, _strict_response_validation=True) as api:
        yield api


@streamed_or_not
def test_chat_completions(client, streamed):
    def ask(messages, **options):
        tools = [{"type": "function", "function": {**TOOL, "parameters": SCHEMA, "strict": True}}]
        options |= {"model": "local", "messages": messages, "tools": tools, "temperature": 0}
        if not streamed:
            return client.chat.completions.create(**options)
        with client.chat.completions.stream(stream_options={"include_usage": True}, **options) as stream:
            return stream.get_final_completion()

    first = ask([QUESTION], tool_choice="required", parallel_tool_calls=False)
    [call] = first.choices[0].message.tool_calls
    assert first.choices[0].finish_reason == "tool_calls"
    assert call.function.name == "get_weather"
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = ask([QUESTION, first.choices[0].message, result], tool_choice="none", stop=[".", "\n"], max_tokens=99)
    assert second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


@streamed_or_not
@pytest.mark.parametrize("stored", [False, True])
def test_responses(client, streamed, stored):
    def ask(items, **options):
        tools = [{"type": "function", **TOOL, "parameters": SCHEMA, "strict": True}]
        options |= {"model": "local", "input": items, "tools": tools, "temperature": 0, "store": stored}
        if not streamed:
            return client.responses.create(**options)
        with client.responses.stream(**options) as stream:
            snapshots = [event.snapshot for event in stream if event.type.endswith(".delta")]
            final = stream.get_final_response()
        assert snapshots[-1] == (final.output_text or final.output[-1].arguments)
        return final

    first = ask([QUESTION], tool_choice={"type": "function", "name": "get_weather"})
    [call] = first.output
    assert first.status == "completed"
    assert call.name == "get_weather"
    assert json.loads(call.arguments) == {"city": "Paris"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    answer = {"format": {"type": "json_schema", "name": "place", "schema": SCHEMA}}
    if stored:
        second = ask([result], tool_choice="none", text=answer, previous_response_id=first.id)
    else:
        second = ask([QUESTION, call, result], tool_choice="none", text=answer)
    assert json.loads(second.output_text) == {"city": "Paris"}
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
    if stored:
        assert client.responses.retrieve(second.id).output_text == second.output_text
        client.responses.delete(second.id)
        with pytest.raises(openai.NotFoundError, match="no such response"):
            client.responses.retrieve(second.id)


@streamed_or_not
def test_messages(claude, streamed):
    shared = {"model": "local", "system": "Be brief.", "tools": [{**TOOL, "input_schema": SCHEMA}]}

    def ask(messages, **options):
        options |= {**shared, "messages": messages, "extra_body": {"temperature": 0}}
        if not streamed:
            return claude.messages.create(**options)
        with claude.messages.stream(**options) as stream:
            return stream.get_final_message()

    first = ask([QUESTION], tool_choice={"type": "any", "disable_parallel_tool_use": True}, max_tokens=200)
    [call] = first.content
    assert first.stop_reason == "tool_use"
    assert call.name == "get_weather"
    assert call.input == {"city": "Paris"}
    prompt_tokens = claude.messages.count_tokens(messages=[QUESTION], **shared).input_tokens
    assert first.usage.input_tokens + first.usage.cache_read_input_tokens == prompt_tokens
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT}]}
    history = [QUESTION, {"role": "assistant", "content": first.content}, result]
    second = ask(history, tool_choice={"type": "none"}, max_tokens=3)
    assert second.stop_reason == "max_tokens"
    assert second.content[0].type == "text"
    assert second.usage.cache_read_input_tokens >= prompt_tokens


def test_messages_continues_a_prefill_and_reports_overflow(claude):
    turns = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "One, two, three,"}]
    options = {"model": "local", "max_tokens": 20, "extra_body": {"temperature": 0}}
    reply = claude.messages.create(messages=turns, stop_sequences=[","], **options)
    assert reply.content[0].text == " four"
    assert reply.stop_reason == "stop_sequence"
    assert reply.stop_sequence == ","
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 8191 maximum"):
        claude.messages.create(messages=[{"role": "user", "content": "word " * 9000}], **options)


def test_reasoning_has_the_clients_types(serve, tmp_path):
    template = tmp_path / "thinking.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}{% endfor %}<think>\n")
    with serve("HuggingFaceTB/SmolLM2-135M-Instruct", "--chat-template", template, "--max-output-tokens", 3) as api:
        with api.responses.stream(model="local", input="Hi", extra_body={"ignore_eos": True}) as stream:
            *_, last = stream
        # The server's limit of three tokens cuts the reply short.
        assert last.type == "response.incomplete"
        [item] = last.response.output
        assert item.type == "reasoning"
        assert item.content[0].text
        url = str(api.base_url).removesuffix("/v1/")
        claude = anthropic.Anthropic(base_url=url, api_key="unused", _strict_response_validation=True)
        options = {"model": "local", "max_tokens": 9, "extra_body": {"ignore_eos": True}}
        with claude.messages.stream(messages=[QUESTION], **options) as stream:
            [block] = stream.get_final_message().content
        assert block.type == "thinking"
        assert block.thinking
        assert block.signature


def test_parse_fills_a_pydantic_model(client):
    class Verdict(pydantic.BaseModel):
        is_city: bool

    messages = [{"role": "user", "content": "Is Paris a city?"}]
    reply = client.chat.completions.parse(model="local", messages=messages, response_format=Verdict, temperature=0)
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    options = {"model": "local", "messages": messages, "max_tokens": 5, "response_format": {"type": "json_object"}}
    assert client.chat.completions.create(**options).choices[0].message.content.lstrip().startswith("{")
