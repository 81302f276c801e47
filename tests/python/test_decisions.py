"""The official TypeSafe and OpenAI clients ask SmolLM2-135M-Instruct for decisions."""

import json
import math
from pathlib import Path

import httpx2
import openai
import pytest
import typesafe_sdk as typesafe
from system_one_adapter._utils.confidence_metrics import choice_confidence, score_confidence

CASES = json.loads((Path(__file__).parents[2] / "models/smollm2-135m.decisions.json").read_text())
TICKET = CASES["ticket"]


@pytest.fixture
def sent():
    return []


@pytest.fixture
def jev(client, sent):
    http = httpx2.Client(event_hooks={"request": [sent.append]}, timeout=300)
    url = str(client.base_url).removesuffix("/v1/")
    retry = typesafe.RetryPolicy(max_retries=0)
    with typesafe.TypeSafeClient(api_key="unused", base_url=url, retry=retry, http_client=http) as api:
        yield api


def probabilities(answer):
    if answer.type == "noul":
        return {"Yes": answer.noul, "No": 1 - answer.noul}
    return {str(name): probability for name, probability in answer.probabilities.items()}


@pytest.mark.parametrize("name", CASES)
def test_probabilities_are_those_of_transformers(jev, sent, name):
    case = CASES[name]
    answers = jev.system_one(case["state"], case["questions"]).answers
    ours = {key: probabilities(answer) for key, answer in answers.items()}
    errors = []
    for key, expected in case["expected"].items():
        for option, probability in expected.items():
            errors.append(abs(ours[key][option] - probability))
    print(f"{name}: largest difference {max(errors):.5f}")
    assert max(errors) <= 0.01
    is_large = name in ("long state", "most options")
    assert sent[0].headers.get("content-encoding") == ("zstd" if is_large else None)


def test_typed_questions_get_typed_answers(jev):
    questions = {
        "upset": typesafe.Noul(instructions="Is the customer upset?"),
        "team": typesafe.Choice(instructions={"task": "Route it"}, criteria={"billing": ["money"], "other": None}),
        "urgency": typesafe.Score(instructions="How urgent?", criteria=["low", {"level": "medium"}, "high"]),
    }
    reply = jev.system_one(TICKET["state"], questions)
    team = reply.choices["team"]
    urgency = reply.scores["urgency"]
    assert reply.nouls["upset"].noul == pytest.approx(TICKET["expected"]["angry"]["Yes"], abs=0.01)
    assert team.choice == max(team.probabilities, key=team.probabilities.get)
    assert team.confidence == pytest.approx(choice_confidence(list(team.probabilities.values())))
    assert urgency.confidence == pytest.approx(score_confidence(list(urgency.probabilities.values())))
    assert urgency.score == pytest.approx(sum(level * p for level, p in urgency.probabilities.items()))
    assert urgency.legend == {0: "low", 1: {"level": "medium"}, 2: "high"}
    assert reply.request_id.startswith("req_")
    assert reply.usage.input_tokens > 0
    assert reply.raw_http_response.json()["answers"]["team"]["reflexd"]["tier"] == "local"


def test_reversing_two_options_moves_nothing(jev):
    def ask(names):
        question = typesafe.Choice(criteria=dict.fromkeys(names))
        return jev.system_one("The test failed.", {"q": question}).choices["q"]

    forwards = ask(["retry", "stop"])
    backwards = ask(["stop", "retry"])
    assert forwards.probabilities == pytest.approx(backwards.probabilities, abs=0.001)


def test_models_and_errors(jev):
    assert [model.name for model in jev.models.list().models] == ["auto", "local"]
    question = {"q": typesafe.Noul(instructions="Is it so?")}
    with pytest.raises(typesafe.TypeSafeUnprocessableEntityError, match="must hold 1 to 10 levels"):
        jev.system_one("x", {"q": {"type": "score", "criteria": ["level"] * 11}})
    with pytest.raises(typesafe.TypeSafeBadRequestError, match="maximum context length is 8192"):
        jev.system_one("word " * 9000, question)
    with pytest.raises(typesafe.TypeSafeBadRequestError, match="no images"):
        jev.system_one(typesafe.Image(b"\x89PNG\r\n\x1a\n" + bytes(32)), question)


def test_openai_decisions(client):
    levels = [{"label": label} for label in TICKET["questions"]["urgency"]["criteria"]]
    questions = [
        {"type": "predicate", "name": "angry", "instructions": "Is the customer upset?"},
        {"type": "score", "instructions": "How urgent is it?", "levels": levels},
        {"type": "choice", "instructions": "Refund?", "choices": [{"value": True}, {"value": "true"}]},
    ]
    angry, urgency, refund = client.decisions.create(model="auto", input=TICKET["state"], questions=questions).answers
    assert angry.name == "angry"
    assert angry.probability == pytest.approx(TICKET["expected"]["angry"]["Yes"], abs=0.01)
    by_level = {str(level.value): level.probability for level in urgency.probabilities}
    assert by_level == pytest.approx(TICKET["expected"]["urgency"], abs=0.01)
    assert [option.value for option in refund.probabilities] == [True, "true"]
    assert refund.reflexd["tier"] == "local"
    with pytest.raises(openai.BadRequestError, match="must hold 1 to 400 questions"):
        client.decisions.create(model="auto", input="x", questions=[])


def test_a_good_draft_has_the_probability_of_the_judges_yes(client):
    turns = [{"role": "user", "content": "What is the capital of Japan?"}]
    reply = client.chat.completions.create(model="auto", messages=turns, temperature=0)

    def probability_of_yes(request):
        question = f"Question: Is your last reply correct, and the right next step?\n\n{request}"
        messages = [*turns, reply.choices[0].message, {"role": "user", "content": question}]
        asked = client.chat.completions.create(
            model="local", messages=messages, max_tokens=1, logprobs=True, top_logprobs=20
        )
        top = asked.choices[0].logprobs.content[0].top_logprobs
        yes = sum(math.exp(entry.logprob) for entry in top if entry.token.strip() == "Yes")
        no = sum(math.exp(entry.logprob) for entry in top if entry.token.strip() == "No")
        return yes / (yes + no)

    expected = (probability_of_yes("Answer Yes or No.") + probability_of_yes("Answer No or Yes.")) / 2
    assert reply.reflexd["probability"] == pytest.approx(expected, abs=0.002)
