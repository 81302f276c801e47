"""Write the tiny checkpoints with recurrent layers or experts, and what `transformers` computes for
them.

pip install -r models/requirements.txt
python models/make_hybrid_references.py
"""

import json
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
import transformers
from make_references import TEXT, TINY_TOKENS, VOCABULARY, byte_level_tokenizer, load, logits_of
from make_table_references import END_TOKEN, write_tiny
from safetensors.torch import load_file, save_file

# Where a router's choice is closer than this, the rounding of keys and values could turn it.
LEAST_MARGIN = 1.5e-3

COMMON: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "hidden_size": 40,
    "intermediate_size": 50,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "eos_token_id": END_TOKEN,
}
EXPERTS = {"num_experts": 5, "moe_intermediate_size": 24}
SECTIONS = {"mrope_section": [2, 1, 1], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 256}
HYBRID = COMMON | {"head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
GEMMA = COMMON | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 40, "num_global_key_value_heads": 1}
GEMMA |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "attention_k_eq_v": True}
VISION = {"depth": 1, "hidden_size": 4, "intermediate_size": 4, "num_heads": 1, "out_hidden_size": 40}
VISION |= {"patch_size": 2, "num_position_embeddings": 4}


def qwen3_5() -> Any:
    text = HYBRID | {"num_hidden_layers": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4} | SECTIONS
    config = transformers.Qwen3_5Config(text_config=text, vision_config=VISION)
    return transformers.Qwen3_5ForConditionalGeneration(config)


def qwen3_5_moe() -> Any:
    text = HYBRID | EXPERTS | {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 22}
    text |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    text |= {"linear_key_head_dim": 12, "linear_value_head_dim": 20, "rope_parameters": YARN | SECTIONS}
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=VISION)
    return transformers.Qwen3_5MoeForConditionalGeneration(config)


def qwen3_moe() -> Any:
    own = {"num_hidden_layers": 2, "head_dim": 16, "num_experts_per_tok": 3}
    config = transformers.Qwen3MoeConfig(**COMMON, **EXPERTS, **own, norm_topk_prob=True, rope_parameters=dict(YARN))
    return transformers.Qwen3MoeForCausalLM(config)


def gemma4_moe() -> Any:
    text = GEMMA | EXPERTS | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "top_k_experts": 2}
    return transformers.Gemma4ForConditionalGeneration(transformers.Gemma4Config(text_config=text))


def gemma4_unified() -> Any:
    config = transformers.AutoConfig.for_model("gemma4_unified_text", **GEMMA, final_logit_softcapping=5.0)
    return transformers.AutoModelForCausalLM.from_config(config)


def randomize(model: Any) -> None:
    """So that attention is sharp, states last for few tokens and for many, and any dropped weight
    shows.
    """
    is_gemma, is_hybrid = "gemma" in model.config.model_type, "qwen3_5" in model.config.model_type
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.copy_(torch.linspace(-6, 1, len(tensor)))
        elif "conv1d" in name or name.endswith("dt_bias"):
            tensor.normal_(std=0.5)
        elif tensor.dim() > 1:
            tensor.normal_(std=(3 if "router" in name else 0.3 if "out_proj" in name else 1) / tensor.shape[-1] ** 0.5)
        else:
            # Qwen3.5 adds one to most gains, and Gemma does not scale its scores.
            tensor.normal_(0.0 if is_hybrid and "linear_attn" not in name else 1.0, 0.2)
            tensor.mul_(0.3 if is_gemma and "q_norm" in name else 1)
        if is_gemma and name.endswith("model.norm.weight"):
            # Otherwise tied embeddings make each token predict itself.
            tensor[::2] *= -1
    model.bfloat16().float()


def least_margin(model: Any) -> float:
    """Between the logits of the last expert that a token takes and the first that it does not."""
    text, margins = model.config.get_text_config(), [LEAST_MARGIN]
    chosen = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 0

    def note(router: Any, inputs: tuple[torch.Tensor], _: Any) -> None:
        logits = (inputs[0] @ router.weight.T).sort(descending=True).values
        margins.append(float((logits[..., chosen - 1] - logits[..., chosen]).min()))

    for name, module in model.named_modules():
        if name.endswith((".mlp.gate", ".router.proj")):
            module.register_forward_hook(note)
    model(torch.tensor([byte_level_tokenizer()(TEXT[200:2600])["input_ids"][:TINY_TOKENS]]))
    return min(margins)


def add_draft_layer(path: Path) -> None:
    """Released checkpoints have one, which `transformers` ignores too."""
    tensors, last = load_file(path), "model.language_model.layers.3."
    draft = {name.replace(last, "mtp.layers.0."): each.clone() for name, each in tensors.items() if last in name}
    draft |= {f"mtp.{name}.weight": torch.zeros(40) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    save_file(tensors | draft | {"mtp.fc.weight": torch.zeros(40, 80)}, path, {"format": "pt"})


def write(make: Callable[[], Any], folder: Path) -> None:
    for seed in count():
        torch.manual_seed(seed)
        model = make().eval()
        randomize(model)
        if least_margin(model) >= LEAST_MARGIN:
            break
    model.bfloat16().save_pretrained(folder)
    if make is qwen3_5:
        add_draft_layer(folder / "model.safetensors")
    if make is gemma4_moe:
        # As released, with the older spelling of the wide heads.
        config = json.loads((folder / "config.json").read_text())
        del config["text_config"]["per_layer_config"]
        config["text_config"] |= {key: GEMMA[key] for key in ("global_head_dim", "num_global_key_value_heads")}
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for maker in (qwen3_5, qwen3_5_moe, qwen3_moe, gemma4_moe, gemma4_unified):
        write_tiny(maker.__name__, partial(write, maker), lambda folder, dtype: logits_of(load(folder, dtype)))
