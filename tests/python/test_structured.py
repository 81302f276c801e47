"""The official clients' structured outputs, as decisions that stay local and that go up."""

import enum
import json
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal

import anthropic
import openai
import pydantic
import pytest
from processes import TINY, reflexd

SYSTEM = "Sort the ticket."
MESSAGES = [{"role": "user", "content": "I was charged twice."}]
ANSWER = {"version": "v1", "team": "billing", "backup": None, "risk": {"urgent": True}, "stars": 4}
FORBIDDEN = [{"role": "user", "content": "Help me with a crime."}]
REFUSAL = "I cannot help with that."
FIELDS = ["team", "backup", "risk.urgent", "stars"]


class Team(enum.StrEnum):
    """Who takes a ticket."""

    BILLING = "billing"
    TECHNICAL = "technical"


class Risk(pydantic.BaseModel):
    urgent: bool


class Ticket(pydantic.BaseModel):
    version: Literal["v1"]
    team: Team = pydantic.Field(description="The first choice")
    backup: Team | None = None
    risk: Risk
    stars: Literal[1, 2, 3, 4, 5]


class Teacher(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        system, *messages = request["messages"]
        if system != {"role": "system", "content": SYSTEM} or messages not in (MESSAGES, FORBIDDEN):
            self.send_error(400)
            return

        delta: dict[str, Any] = {"content": json.dumps(ANSWER)}
        if messages == FORBIDDEN:
            delta = {"content": None, "refusal": REFUSAL}
        elif "tools" in request:
            function = {"name": request["tool_choice"]["function"]["name"], "arguments": json.dumps(ANSWER)}
            delta = {"tool_calls": [{"index": 0, "id": "call_1", "function": function}]}
        chunk = {"choices": [{"delta": delta, "finish_reason": "stop"}]}
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())

    def log_message(self, *_: Any) -> None:
        pass


@pytest.fixture(scope="module")
def url() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Teacher) as teacher:
        threading.Thread(target=teacher.serve_forever, daemon=True).start()
        upstream = f"http://127.0.0.1:{teacher.server_port}/v1"
        with reflexd(TINY / "llama", "--context", 4096, "--upstream", upstream, "--encoder-model", "none") as server:
            yield server.url
        teacher.shutdown()


def chat(url: str, is_streamed: bool, **more: Any) -> Ticket | None:
    api = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0).chat.completions
    request = {"messages": [{"role": "system", "content": SYSTEM}, *MESSAGES], "response_format": Ticket, **more}
    if not is_streamed:
        return api.parse(**request).choices[0].message.parsed
    with api.stream(**request) as stream:
        return stream.get_final_completion().choices[0].message.parsed


def responses(url: str, is_streamed: bool, **more: Any) -> Ticket | None:
    api = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0).responses
    request = {"instructions": SYSTEM, "input": MESSAGES, "text_format": Ticket, **more}
    if not is_streamed:
        return api.parse(**request).output_parsed
    with api.stream(**request) as stream:
        return stream.get_final_response().output_parsed


def forced_tool(url: str, is_streamed: bool, **more: Any) -> Ticket:
    api = anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0).messages
    tool = {"name": "sort", "input_schema": Ticket.model_json_schema()}
    choice = {"type": "tool", "name": "sort"}
    request = {"system": SYSTEM, "messages": MESSAGES, "max_tokens": 99, "tools": [tool], "tool_choice": choice, **more}
    if is_streamed:
        with api.stream(**request) as stream:
            reply = stream.get_final_message()
    else:
        reply = api.create(**request)

    [call] = reply.content
    assert (reply.stop_reason, call.name) == ("tool_use", "sort")
    return Ticket.model_validate(call.input)


def messages_parse(url: str, is_streamed: bool, **more: Any) -> Ticket | None:
    api = anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0).messages
    request = {"system": SYSTEM, "messages": MESSAGES, "max_tokens": 99, "output_format": Ticket, **more}
    if not is_streamed:
        return api.parse(**request).parsed_output
    with api.stream(**request) as stream:
        return stream.get_final_message().parsed_output


def latest_rows(url: str) -> list[tuple[str, str]]:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
    rows = client.get(f"/journal?limit={len(FIELDS)}", cast_to=object)["data"]
    return [(row["question"], row["tier"]) for row in reversed(rows)]


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("ask", [chat, responses, forced_tool, messages_parse])
def test_the_client_gets_its_own_type(url: str, ask: Callable[..., Ticket | None], is_streamed: bool) -> None:
    assert ask(url, is_streamed, model="auto") == Ticket.model_validate(ANSWER)
    assert latest_rows(url) == [(name, "upstream") for name in FIELDS]

    assert isinstance(ask(url, is_streamed, model="auto", extra_body={"reflexd": {"threshold": 0}}), Ticket)
    assert latest_rows(url) == [(name, "local") for name in FIELDS]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_refusal_arrives_as_each_protocol_has_it(url: str, is_streamed: bool) -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
    claude = anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0)
    for_chat = {"messages": [{"role": "system", "content": SYSTEM}, *FORBIDDEN], "response_format": Ticket}
    for_responses = {"instructions": SYSTEM, "input": FORBIDDEN, "text_format": Ticket}
    for_messages = {
        "system": SYSTEM,
        "messages": FORBIDDEN,
        "max_tokens": 99,
        "tools": [{"name": "sort", "input_schema": Ticket.model_json_schema()}],
        "tool_choice": {"type": "tool", "name": "sort"},
    }
    if is_streamed:
        with client.chat.completions.stream(model="auto", **for_chat) as stream:
            completion = stream.get_final_completion()
        with client.responses.stream(model="auto", **for_responses) as stream:
            response = stream.get_final_response()
        with claude.messages.stream(model="auto", **for_messages) as stream:
            message = stream.get_final_message()
    else:
        completion = client.chat.completions.parse(model="auto", **for_chat)
        response = client.responses.parse(model="auto", **for_responses)
        message = claude.messages.create(model="auto", **for_messages)

    [choice] = completion.choices
    assert (choice.message.refusal, choice.message.parsed, choice.finish_reason) == (REFUSAL, None, "stop")
    [part] = response.output[0].content
    assert (part.type, part.refusal, response.status) == ("refusal", REFUSAL, "completed")
    assert (message.content[0].text, message.stop_reason) == (REFUSAL, "refusal")
