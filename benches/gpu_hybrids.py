"""Random GGUF files of Qwen3.5's shapes, for the GPU benchmark's rows on K-quants, recurrent layers
and experts.
"""

import math
import random
import struct
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

# These are GGUF's numbers for the types of tensors.
F32 = 0
Q4_K = 12
Q6_K = 14

BLOCK_WEIGHTS = 256
ALIGNMENT = 32
RECURRENT_HEAD = 128
ATTENTION_HEAD = 256
TAPS = 4
NOISE_BLOCKS = 40_009

Tensors = dict[str, tuple[int, list[int]]]


@cache
def noise(kind: int) -> bytes:
    """Blocks whose weights are around zero, and of a trained model's size."""
    rng = random.Random(kind)
    if kind == F32:
        return struct.pack(f"<{NOISE_BLOCKS}f", *(rng.gauss(0, 0.1) for _ in range(NOISE_BLOCKS)))
    before, len_between, after = {
        Q4_K: (struct.pack("<ee", 2**-14, 7.5 * 2**-14), 140, b""),
        Q6_K: (b"", 208, struct.pack("<e", 2**-16)),
    }[kind]
    return b"".join(before + rng.randbytes(len_between) + after for _ in range(NOISE_BLOCKS))


def encode_text(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()


def encode_value(value: str | float | list[str]) -> bytes:
    if isinstance(value, list):
        return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(encode_text, value))
    if isinstance(value, str):
        return struct.pack("<I", 8) + encode_text(value)
    if isinstance(value, int):
        return struct.pack("<II", 4, value)
    return struct.pack("<If", 6, value)


@dataclass(frozen=True)
class Hybrid:
    layers: int
    hidden: int
    # This is the width of the feed-forward layer, or of each expert and of the shared one.
    intermediate: int
    heads: int
    kv_heads: int
    value_heads: int
    vocabulary: int
    experts: int = 0

    def mixer(self, layer: int) -> Tensors:
        if layer % 4 == 3:
            queries = self.heads * ATTENTION_HEAD
            keys = self.kv_heads * ATTENTION_HEAD
            rows = {"attn_q": (Q4_K, 2 * queries), "attn_k": (Q4_K, keys), "attn_v": (Q6_K, keys)}
            own = {f"attn_{each}_norm.weight": (F32, [ATTENTION_HEAD]) for each in "qk"}
            own["attn_output.weight"] = (Q4_K, [self.hidden, queries])
        else:
            heads = self.value_heads
            values = self.value_heads * RECURRENT_HEAD
            rows = {"attn_qkv": (Q6_K, 2 * values), "attn_gate": (Q4_K, values)}
            rows |= {"ssm_beta": (F32, heads), "ssm_alpha": (F32, heads)}
            own = {"ssm_a": (F32, [heads]), "ssm_dt.bias": (F32, [heads]), "ssm_norm.weight": (F32, [RECURRENT_HEAD])}
            own |= {"ssm_conv1d.weight": (F32, [2 * values, TAPS]), "ssm_out.weight": (Q4_K, [self.hidden, values])}
        return own | {f"{name}.weight": (kind, [count, self.hidden]) for name, (kind, count) in rows.items()}

    def feed(self) -> Tensors:
        wide = (Q4_K, [self.intermediate, self.hidden])
        narrow = (Q6_K, [self.hidden, self.intermediate])
        dense = {"ffn_gate": wide, "ffn_up": wide, "ffn_down": narrow}
        if self.experts:
            routed = {f"{name}_exps": (kind, [self.experts, *shape]) for name, (kind, shape) in dense.items()}
            dense = routed | {f"{name}_shexp": each for name, each in dense.items()}
            dense |= {"ffn_gate_inp": (F32, [self.experts, self.hidden]), "ffn_gate_inp_shexp": (F32, [self.hidden])}
        return {f"{name}.weight": each for name, each in dense.items()}

    def tensors(self) -> Tensors:
        table = [self.vocabulary, self.hidden]
        norm = (F32, [self.hidden])
        tensors = {"token_embd.weight": (Q4_K, table), "output.weight": (Q6_K, table), "output_norm.weight": norm}
        for layer in range(self.layers):
            own = self.mixer(layer) | self.feed() | {"attn_norm.weight": norm, "post_attention_norm.weight": norm}
            tensors |= {f"blk.{layer}.{name}": each for name, each in own.items()}
        return tensors

    def metadata(self) -> dict[str, str | float | list[str]]:
        architecture = "qwen35moe" if self.experts else "qwen35"
        sizes = {
            "block_count": self.layers,
            "context_length": 262_144,
            "embedding_length": self.hidden,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": ATTENTION_HEAD,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "ssm.state_size": RECURRENT_HEAD,
            "ssm.group_count": self.value_heads // 2,
            "ssm.time_step_rank": self.value_heads,
            "ssm.inner_size": self.value_heads * RECURRENT_HEAD,
            "expert_count": self.experts,
            "expert_used_count": 8,
        }
        sizes |= {f"{kind}feed_forward_length": self.intermediate for kind in ("", "expert_", "expert_shared_")}
        tokenizer: dict[str, str | list[str]] = {"model": "gpt2", "pre": "qwen35", "tokens": ["a"]}
        return {
            "general.architecture": architecture,
            **{f"{architecture}.{key}": value for key, value in sizes.items()},
            **{f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()},
        }

    def write_random_file(self, path: Path) -> None:
        metadata = self.metadata()
        tensors = self.tensors()
        sizes = dict[str, int]()
        header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
        header += b"".join(encode_text(key) + encode_value(value) for key, value in metadata.items())
        for name, (kind, shape) in tensors.items():
            place = struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), kind, sum(sizes.values()))
            header += encode_text(name) + place
            blocks = math.prod(shape) if kind == F32 else math.prod(shape) // BLOCK_WEIGHTS
            size = blocks * len(noise(kind)) // NOISE_BLOCKS
            sizes[name] = size + -size % ALIGNMENT

        with path.open("wb") as file:
            file.write(header + bytes(-len(header) % ALIGNMENT))
            for name, size in sizes.items():
                if name.endswith("norm.weight"):
                    values = struct.pack("<f", 1.0) * (size // 4)
                elif name.endswith("ssm_a"):
                    values = struct.pack("<f", -0.1) * (size // 4)
                else:
                    kind, _ = tensors[name]
                    values = noise(kind)
                for done in range(0, size, len(values)):
                    file.write(memoryview(values)[: size - done])


NINE_B = Hybrid(layers=32, hidden=4096, intermediate=12288, heads=16, kv_heads=4, value_heads=32, vocabulary=248_320)
REAL_HYBRIDS = {
    "Qwen3.5-9B": NINE_B,
    "8 layers of Qwen3.5-35B-A3B": replace(NINE_B, layers=8, hidden=2048, intermediate=512, kv_heads=2, experts=256),
}
TINY = Hybrid(layers=4, hidden=256, intermediate=256, heads=1, kv_heads=1, value_heads=2, vocabulary=512)
REHEARSAL_HYBRIDS = dict(zip(REAL_HYBRIDS, [TINY, replace(TINY, layers=1, experts=9)], strict=True))
