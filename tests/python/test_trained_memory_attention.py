"""A small trained Memory Attention checkpoint, in the folder that MEMORY_ATTENTION names, against
its stored logits.
"""

import json
import math
import os
from pathlib import Path

import pytest


@pytest.mark.parametrize("tables", ["device", "host", "file"])
def test_the_last_position_has_the_expected_logprobs(serve, tables):
    folder = Path(os.environ["MEMORY_ATTENTION"])
    expected = json.loads((folder / "expected.json").read_text())
    total = math.log(sum(map(math.exp, expected["last_logits"])))
    with serve(folder, "--tables", tables) as api:

        def logprob(token):
            # The bias picks the token, and does not enter its log-probability.
            options = {"max_tokens": 1, "logprobs": 0, "logit_bias": {str(token): 100}}
            reply = api.completions.create(model="local", prompt=expected["ids"], **options)
            return reply.choices[0].logprobs.token_logprobs[0]

        errors = [abs(logprob(token) - (logit - total)) for token, logit in enumerate(expected["last_logits"])]
    print(f"largest difference {max(errors):.4f}")
    assert max(errors) <= 0.02
