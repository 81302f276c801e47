"""Write the probabilities that `transformers` gives SmolLM2-135M for the prompts that
docs/decisions.md describes.

pip install -r models/requirements.txt
python models/make_decision_references.py
"""

import itertools
import json
import string
from typing import Any

import torch
import transformers
from make_references import HERE, SMOLLM2, TEXT, load, write_json

LETTERS = string.ascii_uppercase
Question = dict[str, Any]

REQUESTS: dict[str, tuple[Any, dict[str, Question]]] = {
    "ticket": (
        "I was charged twice for my café order. Please refund one of them!",
        {
            "angry": {"type": "noul", "instructions": "Is the customer upset?"},
            "money": {"type": "noul", "criteria": {"true": "It is about money", "false": "It is about something else"}},
            "team": {
                "type": "choice",
                "instructions": "Which team should take this?",
                "criteria": {"technical": "Bugs and outages", "billing": "Payments\nand refunds", "other": None},
            },
            "urgency": {"type": "score", "instructions": "How urgent is it?", "criteria": ["low", "medium", "high"]},
        },
    ),
    "step": (
        {"command": "cargo test", "exit_code": 101, "output": ["1 failed"]},
        {"next": {"type": "choice", "instructions": "What now?", "criteria": {"stop": None, "retry": None}}},
    ),
    "long state": (
        TEXT[:6000],
        {
            "legal": {"type": "noul", "instructions": "Is this a legal text?"},
            "recipe": {"type": "noul", "instructions": "Is this a recipe?"},
        },
    ),
    "most options": (
        "7",
        {"number": {"type": "choice", "criteria": {str(number): None for number in range(255)}}},
    ),
}


class Judge:
    def __init__(self) -> None:
        # AutoTokenizer drops the rule for digits that the checkpoint's tokenizer.json has.
        self.model, self.tokenizer = load(SMOLLM2), transformers.PreTrainedTokenizerFast.from_pretrained(SMOLLM2)
        self.vocabulary: dict[str, int] = self.tokenizer.get_vocab()
        pairs = map("".join, itertools.product(LETTERS, repeat=2))
        self.codes = [code for code in [*LETTERS, *pairs] if code in self.vocabulary]

    def read(self, state: str, question: str, request: str, labels: list[str]) -> list[float]:
        state = f"<state>\n{state}\n</state>"
        parts = [question, state] if len(question.encode()) > 4 * len(state.encode()) else [state, question]
        turn = {"role": "user", "content": "\n\n".join([*parts, request])}
        prompt = self.tokenizer.apply_chat_template([turn], add_generation_prompt=True)["input_ids"]
        every = self.model(torch.tensor([prompt])).logits[0, -1].softmax(-1)
        spellings = [[word for word in (label, f"Ġ{label}") if word in self.vocabulary] for label in labels]
        weights = [sum(float(every[self.vocabulary[word]]) for word in words) for words in spellings]
        return [weight / sum(weights) for weight in weights]

    def probabilities(self, state: Any, question: Question) -> dict[str, float]:
        state = state if isinstance(state, str) else json.dumps(state, separators=(",", ":"))
        heading, criteria = (
            f"Question: {question.get('instructions', 'Which fits best?')}",
            question.get("criteria", {}),
        )
        if question["type"] == "noul":
            lines = {"Yes": criteria.get("true"), "No": criteria.get("false")}
        elif question["type"] == "score":
            lines = {str(level): text for level, text in enumerate(criteria)}
        else:
            lines = {name: f"{name}: {text}" if text else name for name, text in sorted(criteria.items())}
        names = list(lines)
        is_rotated = question["type"] == "choice" and len(names) <= 4
        orders = [names[n:] + names[:n] for n in range(len(names))] if is_rotated else [names, names[::-1]]
        means = dict.fromkeys(names, 0.0)
        for order in orders:
            if question["type"] == "noul":
                labels, request = order, f"Answer {order[0]} or {order[1]}."
                listed = [f"{name}: {lines[name]}" for name in order if lines[name]]
            else:
                labels, request = self.codes[: len(order)], "Answer with the letter of the best option."
                listed = [f"{code}. {lines[name]}" for code, name in zip(labels, order, strict=True)]
            text = "\n".join([heading, *(line.replace("\n", "\n   ") for line in listed)])
            for name, probability in zip(order, self.read(state, text, request, labels), strict=True):
                means[name] += probability / len(orders)
        return {name: round(mean, 5) for name, mean in means.items()}


def main() -> None:
    torch.set_grad_enabled(False)
    judge, cases = Judge(), {}
    for name, (state, questions) in REQUESTS.items():
        expected = {key: judge.probabilities(state, question) for key, question in questions.items()}
        cases[name] = {"state": state, "questions": questions, "expected": expected}
    write_json(HERE / "smollm2-135m.decisions.json", cases)


if __name__ == "__main__":
    main()
