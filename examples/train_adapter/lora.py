"""Train a LoRA adapter on an `sft` export with TRL and PEFT, and compare the served adapter with PEFT's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from datasets import load_dataset
from peft import LoraConfig, PeftModel
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, set_seed
from trl import SFTConfig, SFTTrainer

# The backward pass stops at the first adapted layer, so adapting only the last ones saves most of it.
ADAPTED_LAYERS = 12
IGNORED_LABEL = -100


class CompletionTrainer(SFTTrainer):  # type: ignore[misc]
    """On a CPU, TRL computes logits for the prompt too, which takes most of the time. This skips them."""

    def compute_loss(self, model: PeftModel, inputs: dict[str, Any], num_items_in_batch: int) -> torch.Tensor:
        # A batch is one line, so it has no padding to mask.
        (labels,) = inputs["labels"]
        targets = (labels != IGNORED_LABEL).nonzero().flatten()
        logits = model(input_ids=inputs["input_ids"], logits_to_keep=targets - 1, use_cache=False).logits[0]
        return cross_entropy(logits.float(), labels[targets], reduction="sum") / num_items_in_batch


def train(base: str, sft: Path, adapter: Path, dtype: str, threads: int, seed: int) -> None:
    torch.set_num_threads(threads)
    # The adapter's first weights are drawn before the trainer sets its own seed.
    set_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    layers = list(range(model.config.num_hidden_layers))
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=16,
        lora_alpha=32,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "input_linear", "output_linear"],
        layers_to_transform=layers[-ADAPTED_LAYERS:],
    )
    settings = SFTConfig(
        output_dir=str(adapter),
        use_cpu=True,
        bf16=dtype == "bfloat16",
        # Every prompt is longer than TRL's default limit.
        max_length=None,
        # Checkpointing would run the backward pass through every layer.
        gradient_checkpointing=False,
        num_train_epochs=1,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        learning_rate=2e-4,
        seed=seed,
        save_strategy="no",
        report_to="none",
    )
    data = load_dataset("json", data_files=str(sft), split="train")
    trainer = CompletionTrainer(model, settings, train_dataset=data, peft_config=lora)
    trainer.train()
    trainer.save_model()


@dataclass(frozen=True)
class Agreement:
    """The largest differences from the served log-probabilities, over the tokens that the adapter drew."""

    tokens: int
    with_adapter: float
    # If this were small too, the comparison could not tell the adapter from the base.
    without_adapter: float


def compare_with_peft(base: str, adapter: Path, segment: dict[str, Any]) -> Agreement:
    """`segment` is one of an `rl` export."""
    model = AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    model = PeftModel.from_pretrained(model, adapter)
    with_adapter = largest_difference(model, segment)
    with model.disable_adapter():
        without_adapter = largest_difference(model, segment)
    return Agreement(sum(segment["loss_mask"]), with_adapter, without_adapter)


def largest_difference(model: PeftModel, segment: dict[str, Any]) -> float:
    ids = torch.tensor(segment["token_ids"])
    drawn = torch.tensor(segment["loss_mask"]).nonzero().flatten()
    with torch.no_grad():
        logits = model(input_ids=ids[None], logits_to_keep=drawn - 1).logits[0]
    expected = logits.log_softmax(-1).gather(-1, ids[drawn, None]).flatten()
    served = torch.tensor(segment["logprobs"])[drawn]
    return float((served - expected).abs().max())
