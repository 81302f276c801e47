"""Published chat templates, from the folder that CHAT_TEMPLATES names, against `transformers`."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

CHECKPOINT = Path(__file__).parents[2] / "models/tiny/llama"
ENGINE = Path(os.environ["REFLEXD_BINARY"]).parent / "examples/render"
TEMPLATES = sorted(Path(os.environ["CHAT_TEMPLATES"]).glob("*.jinja"))
assert TEMPLATES, "CHAT_TEMPLATES holds no templates"
each_template = pytest.mark.parametrize("template", TEMPLATES, ids=lambda path: path.stem)

SYSTEM = {"role": "system", "content": "Be brief."}
TURNS = [
    {"role": "user", "content": " Is 1 < 2 & naïve?\n"},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": 'Say "why".'},
]
PARAMETERS = {
    "type": "object",
    "properties": {
        "zone": {"type": "string", "description": 'It\'s <b>é</b> & "so"\non', "enum": ["a", "it's"]},
        "Limit": {"type": "number", "default": 1.5, "minimum": 1e-7, "maximum": 1e21, "exclusiveMinimum": 2.0},
        "dry": {"type": "boolean", "default": False, "nullable": True},
        "either": {"type": ["string", "null"], "default": None},
        "untyped": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "rows": {
            "type": "array",
            "items": {"type": "object", "properties": {"b": {"type": "string"}}, "required": ["b"]},
        },
    },
    "required": ["zone"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "look", "description": "Looks 🦀.", "parameters": PARAMETERS}},
    {
        "type": "function",
        "function": {"name": "wait", "description": "", "parameters": {"type": "object", "properties": {}}},
    },
]
ARGUMENTS = {"zone": 'a\n"b" <é>', "Limit": 1e-7, "dry": True, "either": None, "rows": [{"b": "c", "a": 2.0}, []]}


def step(*arguments, content="", **more):
    """A turn that calls once for each of `arguments`, and the results."""
    calls = [
        {"id": f"call0000{n}", "type": "function", "function": {"name": "look", "arguments": own}}
        for n, own in enumerate(arguments)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": 'Found "x"\n'} for call in calls]
    return [{"role": "assistant", "content": content, "tool_calls": calls, **more}, *results]


THINKING = {"reasoning_content": "\nFirst look.\n"}
CONVERSATIONS = [
    TURNS,
    [SYSTEM, *TURNS],
    [SYSTEM, TURNS[0], *step(ARGUMENTS, **THINKING)],
    [TURNS[0], *step(ARGUMENTS, {}, content="Looking.", **THINKING), *step({"zone": "a"})],
    [SYSTEM, TURNS[0], *step(ARGUMENTS, **THINKING), {**TURNS[1], **THINKING}, TURNS[2]],
    [TURNS[0], {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes."}, TURNS[2]],
    [TURNS[0], *step('{"zone": ')],
    [TURNS[0], *step(ARGUMENTS, content=None)],
    [TURNS[0], *step(ARGUMENTS), SYSTEM],
    [SYSTEM, SYSTEM, TURNS[0], TURNS[2]],
    [{"role": "developer", "content": [{"type": "text", "text": "In parts."}]}, TURNS[0]],
    [SYSTEM],
]
SWITCHES = [{}, {"enable_thinking": False}, {"enable_thinking": True, "preserve_thinking": True}]


def assert_renders_as_transformers(template):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(CHECKPOINT, chat_template=template.read_text(), bos_token="<s>")

    def expected(messages, **variables):
        try:
            return tokenizer.apply_chat_template(messages, tokenize=False, **variables)
        except Exception:
            return None

    cases = [
        {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": True, **switches}
        for messages in CONVERSATIONS
        for tools in [None, TOOLS]
        for switches in SWITCHES
    ]
    variables = json.dumps([case | tokenizer.special_tokens_map for case in cases])
    texts = json.loads(
        subprocess.run([ENGINE, template], input=variables, capture_output=True, text=True, check=True).stdout
    )
    assert any(texts)
    for case, text in zip(cases, texts, strict=True):
        assert text == expected(**case), case


@pytest.mark.parametrize(
    "template",
    [path for path in TEMPLATES if path.stem.startswith(("qwen", "llama", "gemma", "smollm"))],
    ids=lambda path: path.stem,
)
def test_the_engine_renders_and_raises_as_transformers_does(template):
    assert_renders_as_transformers(template)


def test_so_it_does_for_smollm2(tmp_path):
    template = tmp_path / "smollm2.jinja"
    template.write_text(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").chat_template)
    assert_renders_as_transformers(template)


def post(client, path, **body):
    return client.post(str(client.base_url).removesuffix("/v1/") + path, body=body, cast_to=object)


@each_template
def test_a_conversation_has_the_same_tokens(serve, template):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(CHECKPOINT, chat_template=template.read_text())
    with serve(CHECKPOINT, "--chat-template", template, "--context", 4096) as client:
        # This one would move the system text to the last turn, so reflexd keeps that in the first.
        for messages in [TURNS] if template.stem == "mistral-nemo" else [TURNS, [SYSTEM, *TURNS]]:
            tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, preserve_thinking=True)
            assert post(client, "/tokenize", messages=messages)["tokens"] == tokens["input_ids"]


@each_template
def test_whatever_a_harness_sends_is_shown_and_the_next_turn_reuses_the_call(serve, template):
    zone = {"type": "object", "properties": {"zone": {"type": "string", "enum": ["it's é"]}}, "required": ["zone"]}
    tools = [{"type": "function", "function": {"name": "look", "description": "Looks far.", "parameters": zone}}]
    history = [
        {"role": "developer", "content": "Rule one."},
        {"role": "developer", "content": "Rule two."},
        TURNS[0],
        TURNS[2],
        *step('{"zone": "first"}', '{"broken', content="Looking."),
        {"role": "system", "content": "Late rule."},
    ]
    switches = {"chat_template_kwargs": {"enable_thinking": False}}
    with serve(CHECKPOINT, "--chat-template", template, "--context", 8192) as client:

        def prompt(messages):
            return post(client, "/detokenize", **post(client, "/tokenize", messages=messages, tools=tools, **switches))[
                "prompt"
            ]

        parts = ["Rule one.", "Rule two.", "Looks far.", "naïve", "why", "first", "broken", "Found", "Late rule."]
        assert [part for part in parts if part not in prompt(history)] == []
        options = {"tool_choice": "required", "parallel_tool_calls": False, "extra_body": switches}
        reply = (
            client.chat.completions.create(model="local", messages=history, tools=tools, **options).choices[0].message
        )
        assert json.loads(reply.tool_calls[0].function.arguments) == {"zone": "it's é"}
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Done."}
        # Only the opening of the reply may differ from how the history shows that turn.
        before, after = prompt(history), prompt([*history, reply.to_dict(), result])
        assert len(os.path.commonprefix([before, after])) >= len(before) - len("<|channel>thought\n<channel|>")
