"""The model and the workloads that the GPU benchmark runs, and what each must read or multiply at
the least.
"""

import json
import math
import random
import shlex
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

TOKENIZER = Path(__file__).resolve().parent.parent / "models/tiny/llama/tokenizer.json"
SHORT_CHAT = Path(__file__).with_name("short_chat.json")
BF16_BYTES = 2
MEMORY_NAMES = {
    "embed_tokens": "embeddings",
    "input_layernorm": "attn_norm",
    "self_attn": "attn",
    "post_attention_layernorm": "mlp_norm",
}


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int
    is_memory_attention: bool = False

    @property
    def kv_width(self) -> int:
        return self.hidden // self.heads * self.kv_heads

    @property
    def kv_bytes_per_token(self) -> int:
        return self.layers * 2 * self.kv_width * BF16_BYTES

    @property
    def layer_matrices(self) -> dict[str, list[int]]:
        return {
            "self_attn.q_proj": [self.hidden, self.hidden],
            "self_attn.k_proj": [self.kv_width, self.hidden],
            "self_attn.v_proj": [self.kv_width, self.hidden],
            "self_attn.o_proj": [self.hidden, self.hidden],
            "mlp.gate_proj": [self.intermediate, self.hidden],
            "mlp.up_proj": [self.intermediate, self.hidden],
            "mlp.down_proj": [self.hidden, self.intermediate],
        }

    @property
    def weights_in_layers(self) -> int:
        return self.layers * sum(rows * columns for rows, columns in self.layer_matrices.values())

    def prefill_flops(self, tokens: int) -> int:
        return 2 * tokens * self.weights_in_layers + 2 * tokens * tokens * self.hidden * self.layers

    def write_random_checkpoint(self, folder: Path) -> None:
        """Its weights have random signs and mantissas, since a GPU multiplies zeros faster."""
        table = [self.vocabulary, self.hidden]
        norm = [self.hidden]
        shapes = {"model.embed_tokens": table, "lm_head": table, "model.norm": norm}
        parts = {**self.layer_matrices, "input_layernorm": norm, "post_attention_layernorm": norm}
        shapes |= {f"model.layers.{n}.{part}": shape for n in range(self.layers) for part, shape in parts.items()}
        if self.is_memory_attention:
            shapes = self.as_memory_attention(shapes)
        sizes = {name: BF16_BYTES * math.prod(shape) for name, shape in shapes.items()}
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        offset = 0
        for name, size in sizes.items():
            header[f"{name}.weight"] = {"dtype": "BF16", "shape": shapes[name], "data_offsets": [offset, offset + size]}
            offset += size
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)

        # The magnitudes are from 1/128 to 1/32. Each tensor repeats a different part of this noise.
        noise = bytearray(random.Random(0).randbytes(BF16_BYTES * 4_000_037))
        noise[1::2] = noise[1::2].translate(bytes(byte & 0x80 | 0x3C for byte in range(256)))
        with (folder / "model.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for name, size in sizes.items():
                own_noise = memoryview(noise)[BF16_BYTES * random.Random(name).randrange(1_000_000) :]
                values = memoryview(b"\x80\x3f" * shapes[name][0]) if name.endswith("norm") else own_noise
                for done in range(0, size, len(values)):
                    file.write(values[: size - done])
        config = {
            "model_type": "llama",
            "vocab_size": self.vocabulary,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "max_position_embeddings": 131_072,
            "rope_theta": 500_000.0,
        }
        if self.is_memory_attention:
            config |= {"model_type": "memory", "num_heads": self.heads, "num_kv_heads": self.kv_heads}
        (folder / "config.json").write_text(json.dumps(config))
        shutil.copy(TOKENIZER, folder)

    def as_memory_attention(self, llama: dict[str, list[int]]) -> dict[str, list[int]]:
        shapes = {name: shape for name, shape in llama.items() if "v_proj" not in name}
        for old, new in MEMORY_NAMES.items():
            shapes = {name.replace(old, new): shape for name, shape in shapes.items()}
        parts = {"m_proj": [self.vocabulary, self.kv_width], "m_norm": [self.hidden // self.heads]}
        return shapes | {
            f"model.layers.{n}.attn.{part}": each for n in range(self.layers) for part, each in parts.items()
        }


@dataclass(frozen=True)
class Decode:
    batch: int
    context: int
    steps: int
    quant: str = "none"
    temperature: float = 0

    @property
    def name(self) -> str:
        weights = "bf16" if self.quant == "none" else self.quant
        return f"decode {weights}, batch {self.batch}, context {self.context}{', sampled' if self.temperature else ''}"

    def bytes_per_step(self, shape: Shape) -> float:
        layer_bits, output_bits = {"none": (16, 16), "q8_0": (8.5, 8.5), "q4_0": (4.5, 8.5)}[self.quant]
        weights = (shape.weights_in_layers * layer_bits + shape.vocabulary * shape.hidden * output_bits) / 8
        tokens = self.batch * (self.context + self.steps / 2)
        return weights + tokens * shape.kv_bytes_per_token


@dataclass(frozen=True)
class Suite:
    shape: Shape
    # This is what `reflexd bench weights` calls that shape.
    shape_name: str
    prefill_tokens: int
    decodes: list[Decode]
    # The three rows of the Memory Attention paper use its standard model, and the batch that it
    # prefills and decodes.
    paper_shape: Shape
    paper_batch: Decode
    # These are the arguments of runs of `reflexd bench`, each of which gives one row.
    over_http: dict[str, str]

    @property
    def probe(self) -> list[int]:
        """A prompt that both programs score, so that a fast but wrong result is not reported as a
        figure.
        """
        return random.Random(0).choices(range(self.shape.vocabulary), k=self.prefill_tokens // 8)


# This has the shape of Llama 3's 8B.
REAL = Suite(
    Shape(layers=32, hidden=4096, intermediate=14336, heads=32, kv_heads=8, vocabulary=128_256),
    shape_name="llama3-8b",
    prefill_tokens=4096,
    decodes=[
        *(Decode(batch, 512, 64) for batch in [1, 8, 64]),
        Decode(1, 100_000, 32),
        Decode(1, 512, 64, temperature=1),
        *(Decode(batch, 512, 64, quant) for quant in ["q8_0", "q4_0"] for batch in [1, 64, 128]),
    ],
    paper_shape=Shape(layers=24, hidden=2048, intermediate=5632, heads=32, kv_heads=32, vocabulary=32_000),
    paper_batch=Decode(8, 2048, 128, temperature=1),
    over_http={
        "cold first token": "raw --depth 0 --batch 1 --prompt-tokens 4096 --output-tokens 32",
        "cached first token": "raw --depth 4096 --batch 1 --prompt-tokens 64 --output-tokens 32",
        "64 streams on one prefix": "raw --depth 4096 --batch 64 --shared --prompt-tokens 16 --output-tokens 32",
        "64 agents": "replay --tasks 64 --concurrency 64",
        "decisions": "decisions --tasks 200 --concurrency 8",
    },
)
REHEARSAL = Suite(
    Shape(layers=2, hidden=128, intermediate=256, heads=2, kv_heads=1, vocabulary=512),
    shape_name="tiny",
    prefill_tokens=100,
    decodes=[replace(work, context=work.context // 250, steps=3) for work in REAL.decodes],
    paper_shape=Shape(layers=2, hidden=64, intermediate=64, heads=1, kv_heads=1, vocabulary=2000),
    paper_batch=Decode(8, 40, 3, temperature=1),
    over_http={
        "cold and cached first token": "raw --depth 64 --batch 1 --prompt-tokens 40 --output-tokens 3 --runs 1",
        # The built-in agents' prompt is too long for the emulator.
        "agents": f"replay --file {shlex.quote(str(SHORT_CHAT))} --output-tokens 3",
        "decisions": "decisions --tasks 1",
    },
)
