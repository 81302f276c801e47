"""Two replicas that share a disk cache, behind the real vllm-router."""

import random
from contextlib import ExitStack

import openai
import pytest
from processes import TINY, eventually, reflexd, router

CONVERSATIONS = 6
PAGE_TOKENS = 32
KEY = "team-key"


@pytest.fixture
def fleet(tmp_path):
    flags = ["--cache-dir", tmp_path, "--restore", "always", "--context", 32768, "--operator-key", KEY]
    with ExitStack() as stack:
        replicas = [stack.enter_context(reflexd(TINY / "llama", *flags)) for _ in range(2)]
        url = stack.enter_context(router(replicas)).url + "/v1"
        yield replicas, stack.enter_context(openai.OpenAI(base_url=url, api_key=KEY, max_retries=0))


def go_on(client, messages):
    messages += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Go on."}]
    return client.chat.completions.create(model="local", messages=messages, max_tokens=4)


def test_follow_ups_hit_and_a_replica_s_death_costs_only_its_requests_in_flight(fleet, tmp_path):
    replicas, client = fleet
    histories = [[{"role": "user", "content": random.Random(n).randbytes(200).hex()}] for n in range(CONVERSATIONS)]
    firsts = [go_on(client, messages) for messages in histories]
    seconds = [go_on(client, messages) for messages in histories]
    for first, second in zip(firsts, seconds, strict=True):
        assert second.reflexd["cache"]["device"] >= first.usage.prompt_tokens - 2
    pages = sum(second.usage.prompt_tokens // PAGE_TOKENS for second in seconds)
    eventually(lambda: len(list(tmp_path.rglob("*.page"))) >= pages)

    victim, survivor = sorted(replicas, key=lambda each: -each.metric("reflexd_prefilled_tokens_total", KEY))
    endless = {"model": "local", "max_tokens": 30000, "stream": True, "extra_body": {"ignore_eos": True}}
    streams = []
    on_victim = []
    for messages in histories:
        before = victim.metric("reflexd_queue_places", KEY)
        streams.append(client.chat.completions.create(messages=messages, **endless))
        next(streams[-1])
        on_victim.append(victim.metric("reflexd_queue_places", KEY) > before)
    assert any(on_victim)
    victim.process.kill()

    for messages, second, stream, has_lost in zip(histories, seconds, streams, on_victim, strict=True):
        cache = go_on(client, messages).reflexd["cache"]
        assert cache["disk" if has_lost else "device"] > second.usage.prompt_tokens - 2 * PAGE_TOKENS
        if not has_lost:
            assert next(stream).choices[0].finish_reason is None
    assert survivor.metric("vllm:num_requests_running", KEY) == on_victim.count(False)
    for stream in streams:
        stream.close()
