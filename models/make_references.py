"""Write the tiny test checkpoints, and what `transformers` computes for them and for some released
ones.

    pip install -r models/requirements.txt
    python models/make_references.py [NAME ...]

A name is the folder of a tiny checkpoint or a released model's preset. Without any, all are written.

The tests compare reflexd with the stored results, so they need neither PyTorch nor a network.
"""

import json
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

Logits = Callable[[list[int]], torch.Tensor]

HERE = Path(__file__).resolve().parent
TEXT = (HERE.parent / "LICENSE").read_text()
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Each released model, with the name of its file of results and the number of positions in that.
RELEASED = [
    (SMOLLM2, "smollm2-135m", 2000),
    ("ibm-granite/granite-4.0-350m", "granite-4.0-350m", 600),
    ("HuggingFaceTB/SmolLM3-3B", "smollm3-3b", 600),
]

# More rows than either tokenizer has tokens, as in Qwen's checkpoints.
VOCABULARY = 421
TINY_TOKENS = 600
CONVERSATION = [
    {"role": "system", "content": "You grant a license."},
    {"role": "user", "content": " Is the Work naïve? 🦀\n"},
    {"role": "assistant", "content": "No <b> & no."},
    {"role": "user", "content": "Why not?"},
]
HEADER_TEMPLATE = """\
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""
BRACKET_TEMPLATE = """\
{{- bos_token -}}
{%- for message in messages -%}
    {%- if loop.index > 1 and message.role == loop.previtem.role -%}
        {{- raise_exception("two turns in a row have one role") -}}
    {%- elif message.role == "assistant" -%}
        {{- " " + message.content + eos_token -}}
    {%- else -%}
        {{- "[INST] " + message.content.strip() + "[/INST]" -}}
    {%- endif -%}
{%- endfor -%}
"""


@dataclass
class Tiny:
    """Between them, the checkpoints cover each dtype, layout and config spelling, on sizes that
    need padding.
    """

    model_type: str
    dtype: torch.dtype
    config: dict[str, Any]
    generation: dict[str, Any] = field(default_factory=dict)
    old_spelling: bool = False
    shard_size: str = "1GB"


TINIES = [
    Tiny(
        "llama",
        torch.bfloat16,
        {
            "tie_word_embeddings": True,
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 5000.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 128,
            },
        },
        old_spelling=True,
    ),
    Tiny(
        "mistral",
        torch.float16,
        {
            "head_dim": 20,
            "sliding_window": 70,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 700.0, "factor": 2.0},
        },
        shard_size="60KB",
    ),
    Tiny(
        "qwen2",
        torch.float32,
        {
            "tie_word_embeddings": True,
            "use_sliding_window": True,
            "sliding_window": 300,
            "max_window_layers": 1,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        },
        generation={"do_sample": True, "temperature": 0.7, "top_k": 1, "repetition_penalty": 1.3},
        old_spelling=True,
    ),
    Tiny("qwen3", torch.bfloat16, {"head_dim": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 3e4}}),
    Tiny("smollm3", torch.bfloat16, {"num_hidden_layers": 4, "pad_token_id": None}),
    Tiny(
        "granitemoehybrid",
        torch.bfloat16,
        {
            "layer_types": ["attention", "attention"],
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 100,
            "mamba_n_heads": 2,
            "position_embedding_type": "rope",
            "attention_multiplier": 0.15,
            "embedding_multiplier": 5.0,
            "residual_multiplier": 0.4,
            "logits_scaling": 0.7,
        },
        old_spelling=True,
    ),
]


def byte_level_tokenizer() -> transformers.PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=special, initial_alphabet=alphabet)
    tokenizer.train_from_iterator([TEXT], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=HEADER_TEMPLATE
    )


def sentencepiece_tokenizer() -> transformers.PreTrainedTokenizerFast:
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(TEXT.split(), trainers.BpeTrainer(vocab_size=150))
    learned = json.loads(trained.to_str())["model"]
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    entries = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocabulary = {entry: index for index, entry in enumerate(entries)}
    merges = [(left, right) for left, right in learned["merges"]]

    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(special)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=BRACKET_TEMPLATE
    )


def write_checkpoint(tiny: Tiny, folder: Path) -> None:
    usual = {
        "vocab_size": VOCABULARY,
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config = transformers.AutoConfig.for_model(tiny.model_type, **(usual | tiny.config))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        # Large enough that attention is sharp, and that a dropped gain or bias changes the result.
        is_gain = "norm" in name
        parameter.normal_(mean=1.0 if is_gain else 0.0, std=0.15 if parameter.dim() == 2 else 0.3)
    model.generation_config.update(**tiny.generation)
    model.to(tiny.dtype).save_pretrained(folder, max_shard_size=tiny.shard_size)
    tokenizer = sentencepiece_tokenizer() if tiny.model_type == "mistral" else byte_level_tokenizer()
    tokenizer.save_pretrained(folder, save_jinja_files=not tiny.old_spelling)
    if tiny.old_spelling:
        respell_as_transformers_4(folder / "config.json")


def respell_as_transformers_4(path: Path) -> None:
    config = json.loads(path.read_text())
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    config["torch_dtype"] = config.pop("dtype")
    config.pop("layer_types", None)
    if config["model_type"] == "granitemoehybrid":
        config["layer_types"] = ["attention"] * config["num_hidden_layers"]
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def load(source: Path | str, dtype: torch.dtype = torch.float32) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype, attn_implementation="eager")


def logits_of(model: Any) -> Logits:
    return lambda tokens: model(torch.tensor([tokens])).logits[0]


def scores(exact: Logits, in_bf16: Logits, tokenizer: Any) -> dict[str, Any]:
    """Some tokens, the five likeliest after each, and the most that running in bf16 moves their
    log-probabilities.
    """
    tokens = tokenizer(TEXT[200:2600])["input_ids"][:TINY_TOKENS]
    best = exact(tokens).log_softmax(-1).topk(5)
    error = (in_bf16(tokens).float().log_softmax(-1).gather(-1, best.indices) - best.values).abs().max()
    return {"tokens": tokens, "top": top_five(exact, tokens), "bf16_error": round(float(error), 4)}


def top_five(logits: Logits, tokens: list[int]) -> list[list[tuple[int, float]]]:
    """For each position, the likeliest next tokens with their log-probabilities."""
    best = logits(tokens).log_softmax(-1).topk(5)
    return [
        [(token, round(logprob, 4)) for token, logprob in zip(ids, logprobs, strict=True)]
        for ids, logprobs in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]


def chat(model: Any, tokenizer: Any) -> dict[str, Any]:
    """A conversation's tokens and its greedy reply."""
    prompt = tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True)["input_ids"]
    reply = model.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)[0, len(prompt) :].tolist()
    text = tokenizer.decode(reply, skip_special_tokens=True)
    return {"messages": CONVERSATION, "prompt": prompt, "reply": reply, "reply_text": text}


def write_json(path: Path, fields: dict[str, Any]) -> None:
    lines = (f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in fields.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_tiny(tiny: Tiny) -> None:
    folder = HERE / "tiny" / tiny.model_type
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(0)
    write_checkpoint(tiny, folder)
    model, tokenizer = load(folder), transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    exact, rounded = logits_of(model), logits_of(load(folder, torch.bfloat16))
    write_json(folder / "expected.json", chat(model, tokenizer) | scores(exact, rounded, tokenizer))


def write_released(hub_id: str, name: str, positions: int) -> None:
    model = load(hub_id)
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_id)
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}

    def label(token: int) -> str:
        """The name that the API gives a token."""
        spelling = bytes(byte_of[character] for character in tokenizer.convert_ids_to_tokens(token))
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    tokens = tokenizer(TEXT)["input_ids"][: positions + 1]
    top = [{label(token): logprob for token, logprob in best} for best in top_five(logits_of(model), tokens[:-1])]
    write_json(HERE / f"{name}.expected.json", {**chat(model, tokenizer), "tokens": tokens, "top": top})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    known = [tiny.model_type for tiny in TINIES] + [name for _, name, _ in RELEASED]
    wanted = sys.argv[1:] or known
    if not set(wanted) <= set(known):
        sys.exit(f"this script writes only {', '.join(known)}")
    for checkpoint in TINIES:
        if checkpoint.model_type in wanted:
            write_tiny(checkpoint)
    for hub_id, name, positions in RELEASED:
        if name in wanted:
            write_released(hub_id, name, positions)
