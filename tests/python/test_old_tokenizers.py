"""Tokenizer files from the time of Llama 2, whose handling of spaces `transformers` overrides."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import LlamaTokenizer

CHECKPOINT = Path(__file__).parents[2] / "models/tiny/mistral"
NORMALIZER = {
    "type": "Sequence",
    "normalizers": [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ],
}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("options", [{}, {"legacy": False}, {"legacy": True}, {"add_prefix_space": False}], ids=str)
def test_spaces_around_control_tokens_match_transformers(serve, tmp_path, options):
    folder = shutil.copytree(CHECKPOINT, tmp_path / "model")
    edit(folder / "tokenizer.json", normalizer=NORMALIZER, pre_tokenizer=None)
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", **options)
    tokenizer = LlamaTokenizer.from_pretrained(folder)
    with serve(folder) as client:
        for text in ["the Work</s>of the<s> License", " the  Work"]:
            tokens = tokenizer(text)["input_ids"]
            ours = client.completions.create(model="local", prompt=text, max_tokens=1)
            # The cache supplies all of `tokens` only if the text's prompt began with exactly those.
            probe = client.completions.create(model="local", prompt=[*tokens, 0], max_tokens=1)
            assert ours.usage.prompt_tokens == probe.usage.prompt_tokens_details.cached_tokens == len(tokens)
