"""The GPU's own ceilings, and the workloads in `transformers` on PyTorch. gpu.py runs this, and
reads its JSON lines.

gpu_pytorch.py CHECKPOINT real|rehearsal
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from gpu_workloads import REAL, REHEARSAL, Decode

CHECKPOINT = sys.argv[1]
IS_REAL = sys.argv[2] == "real"
SUITE = REAL if IS_REAL else REHEARSAL
DEVICE = "cuda" if IS_REAL else "cpu"


def report(name: str, value: object) -> None:
    print(json.dumps({name: value}), flush=True)


def seconds(work: Callable[[], object], repeats: int) -> float:
    """The seconds that one run takes: the median of three timings, after one that warms up."""
    timings = []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.get_device_module(DEVICE).synchronize()
        timings.append((time.perf_counter() - start) / repeats)
    return statistics.median(timings[1:])


def noise(*shape: int) -> Any:
    return torch.randn(*shape, dtype=torch.bfloat16, device=DEVICE)


def tokens(*shape: int) -> Any:
    return torch.randint(SUITE.shape.vocabulary, shape, device=DEVICE)


def report_ceilings() -> None:
    side = 8192 if IS_REAL else 64
    source = noise(16 * side, side)
    target = noise(16 * side, side)
    # A copy reads and writes each byte.
    report("bytes/s", 2 * source.nbytes / seconds(lambda: target.copy_(source), 10))
    report("flop/s", 2 * side**3 / seconds(lambda: source[:side] @ target[:side].T, 20))


def decode_rate(model: Any, work: Decode) -> float:
    shape = SUITE.shape
    cache = transformers.DynamicCache(config=model.config)
    for layer in range(shape.layers):
        past = noise(work.batch, shape.kv_heads, work.context, shape.hidden // shape.heads)
        cache.update(past, past, layer)
    last = tokens(work.batch, 1)
    return work.batch / seconds(lambda: model(last, past_key_values=cache).logits.argmax(-1), 4)


def main() -> None:
    torch.set_grad_enabled(False)
    report("versions", f"PyTorch {torch.__version__}, transformers {transformers.__version__}")
    report_ceilings()
    model = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.bfloat16).to(DEVICE)
    prompt = tokens(1, SUITE.prefill_tokens)
    report("prefill", SUITE.prefill_tokens / seconds(lambda: model(prompt, logits_to_keep=1), 1))
    probe = torch.tensor(SUITE.probe, device=DEVICE)
    logprobs = model(probe[None]).logits[0, :-1].float().log_softmax(-1)
    report("probe", logprobs.gather(1, probe[1:, None])[:, 0].tolist())

    # cuDNN would plan afresh for each new length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    for work in SUITE.decodes:
        if work.quant == "none" and work.temperature == 0:
            report(work.name, decode_rate(model, work))


if __name__ == "__main__":
    main()
