"""Memory Attention (arXiv 2609.28399) in plain PyTorch, for checkpoints in the published layout."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import linear, silu

# The norms of heads use this, whatever `norm_eps` says.
HEAD_EPSILON = 1e-5


class MemoryAttention:
    def __init__(self, folder: Path, dtype: torch.dtype = torch.float32) -> None:
        self.config: dict[str, Any] = json.loads((folder / "config.json").read_text())
        self.weights = {name: tensor.to(dtype) for name, tensor in load_file(folder / "model.safetensors").items()}
        self.head_size: int = self.config["hidden_size"] // self.config["num_heads"]

    def logits(self, tokens: list[int]) -> Tensor:
        ids, epsilon = torch.tensor(tokens), self.config["norm_eps"]
        x = self.weights["model.embeddings.weight"][ids]
        for index in range(self.config["num_hidden_layers"]):
            layer = f"model.layers.{index}"
            x = x + self.attend(f"{layer}.attn", self.norm(f"{layer}.attn_norm", x, epsilon), ids)
            h = self.norm(f"{layer}.mlp_norm", x, epsilon)
            gated = silu(self.project(f"{layer}.mlp.gate_proj", h)) * self.project(f"{layer}.mlp.up_proj", h)
            x = x + self.project(f"{layer}.mlp.down_proj", gated)
        output = "model.embeddings" if self.config["tie_word_embeddings"] else "lm_head"
        return self.project(output, self.norm("model.norm", x, epsilon))

    def attend(self, name: str, h: Tensor, ids: Tensor) -> Tensor:
        q, k = (self.split(self.project(f"{name}.{part}", h)) for part in ("q_proj", "k_proj"))
        v = k + self.norm(f"{name}.m_norm", self.split(self.weights[f"{name}.m_proj.weight"][ids]), HEAD_EPSILON)
        if self.config["qk_norm"]:
            q, k = self.norm(f"{name}.q_norm", q, HEAD_EPSILON), self.norm(f"{name}.k_norm", k, HEAD_EPSILON)
        k, v = (each.repeat_interleave(len(q) // len(k), dim=0) for each in (self.rotate(k), v))

        age = torch.arange(len(ids))[:, None] - torch.arange(len(ids))
        is_hidden = (age < 0) | (age >= (self.config["window_size"] or len(ids)))
        scores = (self.rotate(q) @ k.mT / self.head_size**0.5).masked_fill(is_hidden, -torch.inf)
        mixed = (scores.softmax(-1) @ v).transpose(0, 1).flatten(1)
        if self.config["use_gate"]:
            mixed = mixed * self.project(f"{name}.gate", h).sigmoid()
        return self.project(f"{name}.o_proj", mixed)

    def project(self, name: str, x: Tensor) -> Tensor:
        return linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, name: str, x: Tensor, epsilon: float) -> Tensor:
        scale = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
        return (x * scale).to(x.dtype) * self.weights[f"{name}.weight"]

    def split(self, x: Tensor) -> Tensor:
        """From [token, width] to [head, token, head size]."""
        return x.unflatten(1, (-1, self.head_size)).transpose(0, 1)

    def rotate(self, x: Tensor) -> Tensor:
        frequencies = self.config["rope_theta"] ** -(torch.arange(0, self.head_size, 2) / self.head_size)
        angles = torch.arange(x.shape[1])[:, None] * frequencies
        cos, sin, (first, second) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
