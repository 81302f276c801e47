"""What reflexd sends to each kind of upstream, against the request types of the providers' own
clients.
"""

import json
import threading
import types
import typing
from collections.abc import Iterable
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import openai
import pytest
import typing_extensions
from anthropic.types.message_create_params import MessageCreateParams
from openai.types.chat.completion_create_params import CompletionCreateParams
from openai.types.responses.response_create_params import ResponseCreateParams

KINDS = {
    "openai": ("/v1/chat/completions", CompletionCreateParams, "authorization"),
    "responses": ("/v1/responses", ResponseCreateParams, "authorization"),
    "anthropic": ("/v1/messages", MessageCreateParams, "x-api-key"),
}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
CALL = {"id": "c1", "type": "function", "function": {"name": "visit", "arguments": "{}"}}
TURN = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Where is this?"}, IMAGE]},
        {"role": "assistant", "content": "I will look.", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": [{"type": "text", "text": "Here."}, IMAGE]},
    ],
    "tools": [{"type": "function", "function": {"name": "visit", "parameters": SCHEMA}}],
}
SETTINGS = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "seed": 1, "stop": ["\n"], "reasoning_effort": "low"}
REQUESTS = [
    ("/chat/completions", TURN | SETTINGS | {"max_tokens": 5, "parallel_tool_calls": False}),
    ("/chat/completions", TURN | {"tool_choice": "required"}),
    ("/chat/completions", TURN | {"tool_choice": "none", "response_format": {"type": "json_object"}}),
    ("/systemone", {"state": "x", "questions": {"q": {"type": "noul", "instructions": "Is it so?"}}}),
]


def fits(value, kind):
    """Unlike pydantic, this allows no unknown key, and looks inside an `Iterable`."""
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if typing_extensions.is_typeddict(kind):
        members = typing.get_type_hints(kind, include_extras=True)
        required = {name for name, member in members.items() if typing.get_origin(member) is typing.Required}
        has_its_keys = isinstance(value, dict) and required <= value.keys() <= members.keys()
        return has_its_keys and all(fits(member, members[name]) for name, member in value.items())
    if origin in (typing.Required, typing.Annotated):
        return fits(value, arguments[0])
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, option) for option in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin is dict:
        return isinstance(value, dict) and all(fits(member, arguments[1]) for member in value.values())
    if origin and issubclass(origin, Iterable):
        return isinstance(value, list) and all(fits(item, arguments[0]) for item in value)
    return isinstance(value, (int, float) if kind is float else kind)


@pytest.fixture(scope="module")
def upstream():
    class Refuser(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            self.server.heard.append((self.path, self.headers, body))
            self.send_error(400)

    with HTTPServer(("127.0.0.1", 0), Refuser) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("kind", KINDS)
def test_each_request_has_the_providers_type(serve, upstream, tmp_path, monkeypatch, kind):
    config = tmp_path / "reflexd.toml"
    upstream.heard = []
    config.write_text(
        "[[upstreams]]\n"
        "name = 'up'\n"
        f"kind = '{kind}'\n"
        f"url = 'http://127.0.0.1:{upstream.server_port}/v1'\n"
        "model = 'big'\n"
        "api_key_env = 'KEY'\n"
    )
    monkeypatch.setenv("KEY", "ours")
    with serve(Path(__file__).parents[2] / "models/tiny/llama", "--config", config) as client:
        for path, body in REQUESTS:
            with pytest.raises(openai.BadRequestError):
                client.post(path, body=body | {"model": "up"}, cast_to=object)
    route, request_type, key_header = KINDS[kind]
    # The decision is asked twice: with structured output, and without.
    assert len(upstream.heard) == len(REQUESTS) + 1
    for path, headers, body in upstream.heard:
        assert path == route
        assert headers[key_header].endswith("ours")
        assert fits(body, request_type), json.dumps(body)
        assert not fits(body | {"unknown": 1}, request_type)
