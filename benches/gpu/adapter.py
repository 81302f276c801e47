"""Times a model with a random LoRA on all its linear layers."""

import json
from dataclasses import replace
from pathlib import Path

from .random_gguf import noise
from .random_w4a16 import Stored, projections, write_weights
from .results import OURS
from .session import Session
from .shapes import Kind, Shape
from .suite import LLAMA_Q4_K_M
from .timing import measure

RANK = 16
NAME = f"{LLAMA_Q4_K_M.name}+lora"


def write_adapter(folder: Path, shape: Shape) -> None:
    factors = []
    for layer in range(shape.layers):
        for module, (rows, columns) in projections(shape).items():
            name = f"base_model.model.model.layers.{layer}.{module}"
            factors.append(Stored(f"{name}.lora_A.weight", "BF16", (RANK, columns), noise(Kind.BF16)))
            factors.append(Stored(f"{name}.lora_B.weight", "BF16", (rows, RANK), noise(Kind.BF16)))
    folder.mkdir(exist_ok=True)
    write_weights(folder / "adapter_model.safetensors", factors)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))


def measure_adapter(session: Session) -> None:
    model = LLAMA_Q4_K_M
    shape = session.suite.shapes[model.family]
    folder = session.scratch / "adapter"
    write_adapter(folder, shape)
    with session.serving(session.gguf(model), "--lora", f"{NAME}={folder}") as started:
        measure(session, replace(started.server, model=NAME), OURS, NAME, shape, model.headline)
