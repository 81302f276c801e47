"""Write the tiny checkpoints that have tables, and what independent code computes for them.

pip install -r models/requirements.txt
python models/make_table_references.py
"""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from make_references import (
    CONVERSATION,
    HERE,
    VOCABULARY,
    Logits,
    byte_level_tokenizer,
    load,
    logits_of,
    scores,
    write_json,
)
from memory_attention import MemoryAttention
from safetensors.torch import load_file, save_file

END_TOKEN = 2

# Every option is on, and the MLP's width is left to its formula. It has more tables than the GPU's
# ring has slots.
MEMORY: dict[str, Any] = {
    "model_type": "memory",
    "architectures": ["MemoryForCausalLM"],
    "vocab_size": VOCABULARY,
    "hidden_size": 36,
    "num_hidden_layers": 4,
    "num_heads": 6,
    "num_kv_heads": 2,
    "intermediate_size": None,
    "hidden_ratio": 4,
    "norm_eps": 1e-3,
    "rope_theta": 2000.0,
    "max_position_embeddings": 1024,
    "qk_norm": True,
    "qkv_bias": True,
    "use_gate": True,
    "window_size": 90,
    "tie_word_embeddings": False,
    "eos_token_id": END_TOKEN,
}

# The heads have their real sizes. The fourth layer shares the second's keys and values, and the
# fifth the third's.
GEMMA: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size": 36,
    "hidden_size_per_layer_input": 12,
    "intermediate_size": 50,
    "num_hidden_layers": 5,
    "num_kv_shared_layers": 2,
    "layer_types": [f"{kind}_attention" for kind in ("sliding", "sliding", "full", "sliding", "full")],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "sliding_window": 50,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 3.0,
    "max_position_embeddings": 1024,
    "eos_token_id": END_TOKEN,
}


def write_memory(folder: Path) -> None:
    hidden, keys, head, inner = 36, 12, 6, 256
    matrices = {"model.embeddings": (VOCABULARY, hidden), "lm_head": (VOCABULARY, hidden)}
    gains, biases = {"model.norm": hidden}, dict[str, int]()
    for index in range(MEMORY["num_hidden_layers"]):
        attn, mlp = f"model.layers.{index}.attn", f"model.layers.{index}.mlp"
        outputs = {f"{attn}.q_proj": hidden, f"{attn}.k_proj": keys, f"{attn}.gate": hidden}
        biases |= outputs
        outputs |= {f"{attn}.o_proj": hidden, f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        matrices |= {name: (rows, hidden) for name, rows in outputs.items()}
        matrices |= {f"{mlp}.down_proj": (hidden, inner), f"{attn}.m_proj": (VOCABULARY, keys)}
        gains |= {f"{attn}_norm": hidden, f"{mlp}_norm": hidden} | {f"{attn}.{each}_norm": head for each in "qkm"}
    weights = {f"{name}.weight": torch.randn(shape) / shape[1] ** 0.5 for name, shape in matrices.items()}
    weights |= {f"{name}.weight": 1 + 0.3 * torch.randn(width) for name, width in gains.items()}
    weights |= {f"{name}.bias": 0.3 * torch.randn(width) for name, width in biases.items()}
    weights = {name: tensor.bfloat16() for name, tensor in weights.items()}
    # One table is so small that the epsilon of its norm matters, and each type of number has a
    # table.
    tables = [f"model.layers.{index}.attn.m_proj.weight" for index in range(2)]
    weights |= {tables[0]: weights[tables[0]].float() * 0.01, tables[1]: weights[tables[1]].half()}
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(MEMORY, indent=2) + "\n")


def write_gemma(folder: Path) -> None:
    model = transformers.Gemma4ForConditionalGeneration(transformers.Gemma4Config(text_config=GEMMA))
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 2:
            tensor.normal_(std=2 / tensor.shape[1] ** 0.5 if "embed" in name or "head" in name else 0.15)
        else:
            # Gemma's scores are not scaled, so wide heads need small gains.
            tensor.normal_(1.0, 0.2).mul_(0.08 if "q_norm" in name else 1)
    # Otherwise tied embeddings make each token predict itself.
    model.model.language_model.norm.weight[::2] *= -1
    model.bfloat16().save_pretrained(folder)

    # As released: with the older spelling of the wide heads, and with tensors that text has no use
    # for.
    config = json.loads((folder / "config.json").read_text())
    del config["text_config"]["per_layer_config"]
    config["text_config"]["global_head_dim"] = 512
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    unused = {"model.vision_tower.patch_embedder.input_proj.weight": torch.zeros(4, 4, dtype=torch.int8)}
    save_file(load_file(folder / "model.safetensors") | unused, folder / "model.safetensors", {"format": "pt"})


def chat(logits: Logits, tokenizer: Any) -> dict[str, Any]:
    """A conversation's tokens and its greedy reply."""
    prompt, reply = tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True)["input_ids"], list[int]()
    while len(reply) < 24 and END_TOKEN not in reply:
        reply.append(int(logits(prompt + reply)[-1].argmax()))
    text = tokenizer.decode(reply, skip_special_tokens=True)
    return {"messages": CONVERSATION, "prompt": prompt, "reply": reply, "reply_text": text}


def write_tiny(name: str, write: Callable[[Path], None], run: Callable[[Path, torch.dtype], Logits]) -> None:
    folder = HERE / "tiny" / name
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(0)
    write(folder)
    tokenizer = byte_level_tokenizer()
    tokenizer.save_pretrained(folder)
    exact, rounded = run(folder, torch.float32), run(folder, torch.bfloat16)
    write_json(folder / "expected.json", chat(exact, tokenizer) | scores(exact, rounded, tokenizer))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    write_tiny("memory", write_memory, lambda folder, dtype: MemoryAttention(folder, dtype).logits)
    write_tiny("gemma4", write_gemma, lambda folder, dtype: logits_of(load(folder, dtype)))
