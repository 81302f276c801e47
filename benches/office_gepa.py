"""Has GEPA tune a prompt for `office.py`, with the served model as the agent and for reflection."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import gepa
import office
from office import Task
from office_case import NO_THINKING, attempt
from server import Server

REFLECTION_TOKENS = 1024


@dataclass
class Adapter:
    """GEPA sees what `reflexd improve` sees of a run: its request, its reply and the check's note."""

    server: Server
    in_flight: int
    propose_new_texts: None = None

    def evaluate(self, batch: list[Task], candidate: dict[str, str], capture_traces: bool = False) -> Any:
        with ThreadPoolExecutor(self.in_flight) as pool:
            tried = list(pool.map(lambda task: attempt(f"{self.server.url}/v1", task, **candidate), batch))
        traces = []
        for task, (verdict, reply) in zip(batch, tried, strict=True):
            message = reply["choices"][0]["message"]
            calls = [call["function"] for call in message.get("tool_calls") or []]
            output = json.dumps(calls) if calls else message["content"]
            traces.append({"Inputs": task.request, "Generated Outputs": output, "Feedback": verdict.note or "Correct."})
        scores = [float(verdict.reward) for verdict, _ in tried]
        return gepa.EvaluationBatch(outputs=traces, scores=scores, trajectories=traces if capture_traces else None)

    def make_reflective_dataset(
        self, candidate: dict[str, str], eval_batch: Any, components_to_update: list[str]
    ) -> Any:
        return dict.fromkeys(components_to_update, eval_batch.trajectories)

    def reflect(self, prompt: str) -> str:
        reply = self.server.post(
            "/v1/chat/completions",
            model="local",
            messages=[{"role": "user", "content": prompt}],
            max_tokens=REFLECTION_TOKENS,
            chat_template_kwargs=NO_THINKING,
        )
        return str(reply["choices"][0]["message"]["content"])


def tune(
    server: Server, tasks: list[Task], rollouts: int, place: str, minibatch: int, in_flight: int
) -> tuple[dict[str, str], int]:
    """Returns the best text for `place`, which is an argument of `attempt`, and the rollouts that it took."""
    adapter = Adapter(server, in_flight)
    validation = len(tasks) // 4
    result = gepa.optimize(
        seed_candidate={place: office.SYSTEM},
        trainset=tasks[validation:],
        valset=tasks[:validation],
        adapter=adapter,
        reflection_lm=adapter.reflect,
        reflection_minibatch_size=minibatch,
        max_metric_calls=rollouts,
    )
    return result.best_candidate, result.total_metric_calls
