"""Published chat templates, from the folder that CHAT_TEMPLATES names, against `transformers`."""

import os
from pathlib import Path

import pytest
from transformers import PreTrainedTokenizerFast

CHECKPOINT = Path(__file__).parents[2] / "models/tiny/llama"
TEMPLATES = sorted(Path(os.environ["CHAT_TEMPLATES"]).glob("*.jinja"))
assert TEMPLATES, "CHAT_TEMPLATES holds no templates"
TURNS = [
    {"role": "user", "content": " Is 1 < 2 & naïve?\n"},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": 'Say "why".'},
]


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda path: path.stem)
def test_a_conversation_has_the_same_tokens(serve, template):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(CHECKPOINT, chat_template=template.read_text())
    with serve(CHECKPOINT, "--chat-template", template, "--context", 4096) as client:
        for messages in [TURNS, [{"role": "system", "content": "Be brief."}, *TURNS]]:
            tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            chat = client.chat.completions.create(model="local", messages=messages, max_tokens=1)
            # The cache supplies all of `tokens` only if the chat's prompt began with exactly those.
            probe = client.completions.create(model="local", prompt=[*tokens, 0], max_tokens=1)
            assert chat.usage.prompt_tokens == probe.usage.prompt_tokens_details.cached_tokens == len(tokens)
