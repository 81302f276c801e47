"""`reflexd convert` on SmolLM2-135M-Instruct."""

import math
import os
import re
import subprocess
from pydoc_data.topics import topics

import openai
import pytest
from test_smollm2 import EXPECTED, differences_from_transformers

# Python's manual, without the paragraphs that it repeats.
PARAGRAPHS = list(dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n")))


@pytest.fixture
def convert(tmp_path):
    def run(paragraphs, *flags):
        (tmp_path / "text").write_text("\n\n".join(paragraphs))
        files = ["--text", tmp_path / "text", "--out", tmp_path / "out"]
        command = [os.environ["REFLEXD_BINARY"], "convert", "HuggingFaceTB/SmolLM2-135M-Instruct", *files, *flags]
        return tmp_path / "out", subprocess.check_output(command, text=True)

    return run


def test_with_its_first_layer_converted_it_matches_transformers(convert, serve):
    folder, _ = convert(PARAGRAPHS, "--layers", "1", "--max-tokens", "1000")
    with serve(folder) as api:
        errors = differences_from_transformers(api)
    print(f"largest difference {max(errors):.4f}")
    assert max(errors) <= 0.02


def test_with_all_layers_converted_it_is_little_worse(convert, serve, client):
    folder, report = convert(PARAGRAPHS, "--max-tokens", "10000")
    print(report)
    assert float(re.findall(r"\((\S+) times\)", report)[0]) < 1.7
    with serve(folder, "--tables", "file") as api:
        reply = api.chat.completions.create(model="local", messages=EXPECTED["messages"], temperature=0, max_tokens=9)
        assert reply.choices[0].message.content.strip()
        # The server must agree, on text that the conversion has not even been tested on.
        unseen = "\n\n".join(PARAGRAPHS[-400:])[:2000]
        assert perplexity(api, unseen) < 2 * perplexity(client, unseen)


def perplexity(api, text):
    lenient = openai.OpenAI(base_url=api.base_url, api_key="unused")
    reply = lenient.completions.create(model="local", prompt=text, max_tokens=0, echo=True, logprobs=0)
    logprobs = reply.choices[0].logprobs.token_logprobs[-300:]
    result = math.exp(-sum(logprobs) / len(logprobs))
    print(f"perplexity {result:.2f}")
    return result
