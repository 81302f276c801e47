"""Write a random LoRA for each of several tiny checkpoints, and what PEFT computes with it.

pip install -r models/requirements.txt
python models/make_adapter_references.py
"""

import json
import shutil
from typing import Any

import peft
import torch
from make_references import HERE, load, logits_of, top_five, write_json

POSITIONS = 120

# Each takes an adapter on all its linear layers, unless its options name others.
OPTIONS: dict[str, dict[str, Any]] = {
    "llama": {"r": 4, "lora_alpha": 8},
    "qwen3": {"r": 3, "lora_alpha": 4, "use_rslora": True, "rank_pattern": {"v_proj": 5}},
    "granitemoehybrid": {"r": 2, "lora_alpha": 6},
    "gemma4": {"r": 2, "lora_alpha": 4},
    "qwen3_5": {"r": 2, "lora_alpha": 2},
    "qwen3_moe": {"r": 2, "lora_alpha": 4, "target_modules": ["q_proj", "v_proj"]},
}


def write_adapter(name: str, options: dict[str, Any]) -> None:
    base = HERE / "tiny" / name
    folder = HERE / "tiny/adapters" / name
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(0)
    model = peft.get_peft_model(load(base), peft.LoraConfig(**{"target_modules": "all-linear"} | options))
    for parameter_name, parameter in model.named_parameters():
        if "lora_B" in parameter_name:
            parameter.copy_(torch.randn_like(parameter) * 0.1)
    model.peft_config["default"].base_model_name_or_path = f"tiny/{name}"
    model.save_pretrained(str(folder))
    (folder / "README.md").unlink()

    # The results are those of the saved files, which are what reflexd reads.
    saved = peft.PeftModel.from_pretrained(load(base), str(folder))
    tokens = json.loads((base / "expected.json").read_text())["tokens"][:POSITIONS]
    write_json(folder / "expected.json", {"tokens": tokens, "top": top_five(logits_of(saved), tokens)})


if __name__ == "__main__":
    with torch.no_grad():
        for name, options in OPTIONS.items():
            write_adapter(name, options)
