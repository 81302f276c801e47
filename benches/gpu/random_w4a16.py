"""Writes a Llama with random four-bit weights in groups of 128, as compressed-tensors packs them."""

import json
import math
import random
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .random_gguf import CHAT_TEMPLATE, CONTROL_TOKENS, NOISE_BLOCKS, noise, vocabulary, write_repeating
from .shapes import Kind, Shape

GROUP = 128
WEIGHTS_PER_WORD = 8
NUMBER_BYTES = {"BF16": 2, "I32": 4, "I64": 8}

# These are in bf16. Levels run from -8 to 7, so scales of one sign would give every row a bias.
ONE = b"\x80\x3f"
SCALES = b"\x80\x3b\x80\xbb"


@dataclass(frozen=True)
class Stored:
    name: str
    dtype: str
    shape: tuple[int, ...]
    # The tensor repeats these bytes.
    pattern: bytes

    @property
    def size(self) -> int:
        return math.prod(self.shape) * NUMBER_BYTES[self.dtype]


def projections(shape: Shape) -> dict[str, tuple[int, int]]:
    """The rows and columns of each matrix of a Llama's layer."""
    hidden = shape.hidden
    queries = shape.heads * shape.head
    keys = shape.kv_heads * shape.head
    return {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (shape.intermediate, hidden),
        "mlp.up_proj": (shape.intermediate, hidden),
        "mlp.down_proj": (hidden, shape.intermediate),
    }


def tensors(shape: Shape) -> Iterator[Stored]:
    hidden = shape.hidden
    for name in ["model.embed_tokens", "lm_head"]:
        yield Stored(f"{name}.weight", "BF16", (shape.vocabulary, hidden), noise(Kind.BF16))
    yield Stored("model.norm.weight", "BF16", (hidden,), ONE)
    for layer in range(shape.layers):
        for norm in ["input_layernorm", "post_attention_layernorm"]:
            yield Stored(f"model.layers.{layer}.{norm}.weight", "BF16", (hidden,), ONE)
        for module, (rows, columns) in projections(shape).items():
            name = f"model.layers.{layer}.{module}.weight"
            levels = random.Random(name).randbytes(NOISE_BLOCKS)
            yield Stored(f"{name}_packed", "I32", (rows, columns // WEIGHTS_PER_WORD), levels)
            yield Stored(f"{name}_scale", "BF16", (rows, columns // GROUP), SCALES)
            yield Stored(f"{name}_shape", "I64", (2,), struct.pack("<2q", rows, columns))


def write_weights(path: Path, stored: list[Stored]) -> None:
    entries = {}
    offset = 0
    for each in stored:
        entries[each.name] = {"dtype": each.dtype, "shape": each.shape, "data_offsets": [offset, offset + each.size]}
        offset += each.size
    header = json.dumps(entries).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for each in stored:
            # A short pattern would take a call for every few bytes.
            write_repeating(file, each.pattern * (1 + NOISE_BLOCKS // len(each.pattern)), each.size)


def config(shape: Shape) -> dict[str, object]:
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP}
    return {
        "model_type": "llama",
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head,
        "vocab_size": shape.vocabulary,
        "max_position_embeddings": 131_072,
        "rope_theta": 5e5,
        "eos_token_id": 1,
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            "ignore": ["lm_head"],
        },
    }


def tokenizer(shape: Shape) -> dict[str, object]:
    tokens, merges = vocabulary(shape.vocabulary)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    return {
        "added_tokens": [{"id": index, "content": token} | flags for index, token in enumerate(CONTROL_TOKENS)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: index for index, token in enumerate(tokens)}, "merges": merges},
    }


def write_w4a16(folder: Path, shape: Shape) -> None:
    folder.mkdir()
    write_weights(folder / "model.safetensors", list(tensors(shape)))
    (folder / "config.json").write_text(json.dumps(config(shape)))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer(shape)))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
