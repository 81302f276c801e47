"""64 clients of every kind against a small KV pool and a flaky upstream, for SOAK_SECONDS."""

import gzip
import http.client
import json
import os
import random
import re
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from processes import TINY, eventually, reflexd
from stand_in import upstream

# Memory rises for the first 20,000 requests or so, and the middle of the run must come after that.
SECONDS = int(os.environ.get("SOAK_SECONDS", 150))
CLIENTS = 64
POOL_TOKENS = 2048
KEYS = ["one", "two", "three", "operator"]
WORDS = ["the", "file", "test", "failed", "run", "again", "é", "<|im_end|>", "cache", "agent"]
LAST_EVENTS = rb"response\.(completed|incomplete|failed)|message_stop|error"
ENDINGS = re.compile(rb"^(data: \[DONE\]|event: (%b)\n.*)\n\n" % LAST_EVENTS, re.MULTILINE)
TOOL = {"type": "function", "function": {"name": "run", "parameters": {"properties": {"on": {"type": "boolean"}}}}}


def words(rng, most):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))


def some_request(rng):
    # Texts recur and few responses are stored, or the warm-up would last as long as their bounded
    # stores take to fill.
    system = words(random.Random(rng.randrange(12)), 40)
    question = words(random.Random(rng.randrange(500)), 12)
    messages = [{"role": "user", "content": question}]
    chat = {"messages": [{"role": "system", "content": system}, *messages]}
    common = {
        "model": rng.choice(["local", "local", "auto", "frontier"]),
        "stream": rng.random() < 0.6,
        "store": rng.random() < 0.02,
    }
    limit = rng.randint(1, 40)
    criteria = {"retry": None, "stop": None}
    requests = [
        ("/v1/chat/completions", {**common, **chat, "max_tokens": limit}),
        ("/v1/chat/completions", {**common, **chat, "max_tokens": limit, "tools": [TOOL], "tool_choice": "required"}),
        ("/v1/completions", {**common, "model": "local", "prompt": system + question, "n": 3, "max_tokens": limit}),
        ("/v1/responses", {**common, "instructions": system, "input": question, "max_output_tokens": limit}),
        ("/v1/messages", {**common, "system": system, "messages": messages, "max_tokens": limit}),
        ("/v1/systemone", {"state": question, "questions": {"q": {"type": "choice", "criteria": criteria}}}),
        ("/v1/decisions", {"input": question, "questions": [{"type": "predicate", "instructions": "Done?"}]}),
    ]
    return rng.choice(requests)


def exchange(port, rng):
    """Returns the client's manner, and the reply's id and status if it saw them."""
    manner = rng.choices(["proper", "packed", "slow", "leaves", "leaves early", "bad"], [12, 1, 1, 2, 2, 2])[0]
    path, request = some_request(rng)
    body = json.dumps(request).encode()
    headers = {"x-api-key": rng.choice(KEYS)}
    if manner == "packed":
        body = gzip.compress(body)
        headers["content-encoding"] = "gzip"
    elif manner == "bad":
        body = rng.choice([body[: rng.randrange(len(body))], rng.randbytes(1000), b"[" * 1000, b"{}"])
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        connection.request("POST", path, body, headers)
        if manner == "leaves early":
            time.sleep(rng.random() / 5)
            return manner, None, None
        reply = connection.getresponse()
        request_id = reply.headers["x-request-id"]
        assert request_id, "the reply has no id"
        seen = manner, request_id, reply.status
        text = reply.read(rng.randint(1, 200))
        if manner == "leaves":
            return seen
        if manner == "slow":
            time.sleep(3 * rng.random())
        text += reply.read()
    if reply.headers["content-type"] == "text/event-stream":
        assert [ending.end() for ending in ENDINGS.finditer(text)] == [len(text)], text
    else:
        assert isinstance(json.loads(text), dict)

    if manner == "bad":
        assert reply.status in (400, 422), text
    elif request.get("model") == "local":
        assert reply.status == 200, text
    else:
        # A request that may escalate can also meet one of the upstream's faults.
        assert reply.status in (200, 429, 502, 503, 504), text
    return seen


def client(port, seed, deadline):
    rng = random.Random(seed)
    seen = []
    while time.monotonic() < deadline:
        seen.append(exchange(port, rng))
    return seen


def footprint(server):
    """The server's resident memory in MiB, and the number of files that it has open."""
    process = Path(f"/proc/{server.process.pid}")
    resident_mib = int(re.findall(r"VmRSS:\s+(\d+)", (process / "status").read_text())[0]) / 1024
    return resident_mib, len(os.listdir(process / "fd"))


def assert_nothing_is_held(server, port):
    gauges = ["reflexd_queue_places", "reflexd_waiting", "reflexd_running", "reflexd_leased_pages"]
    eventually(lambda: not any(server.metric(name, "operator") for name in gauges))
    assert f"({POOL_TOKENS} tokens)" in server.log.read_text()
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        whole_pool = {"prompt": [7] * (POOL_TOKENS - 1), "max_tokens": 1}
        connection.request("POST", "/v1/completions", json.dumps(whole_pool), {"x-api-key": KEYS[0]})
        assert json.load(connection.getresponse())["usage"]["total_tokens"] == POOL_TOKENS


def test_every_request_ends_once_no_page_leaks_and_memory_is_flat(tmp_path):
    flags = ["--kv-memory", "720KiB", "--disk-cache", "16MiB", "--restore", "always", "--encoder-model", TINY / "bert"]
    flags += ["--api-key", ",".join(KEYS[:-1]), "--operator-key", KEYS[-1], "--config", tmp_path / "config.toml"]
    with upstream(fault_share=0.2) as table:
        (tmp_path / "config.toml").write_text(f"daily_budget_usd = 1e6\ncontext = {POOL_TOKENS}\n{table}")
        with reflexd(TINY / "llama", *flags, REFLEXD_LOG_FORMAT="json") as server, ThreadPoolExecutor(CLIENTS) as pool:
            port = int(server.url.split(":")[-1])
            deadline = time.monotonic() + SECONDS
            footprints = []
            clients = [pool.submit(client, port, seed, deadline) for seed in range(CLIENTS)]
            while time.monotonic() < deadline:
                footprints.append(footprint(server))
                time.sleep(0.5)
            seen = [each for done in clients for each in done.result()]
            assert_nothing_is_held(server, port)
            _, open_files = footprint(server)
            assert open_files < CLIENTS
            server.process.terminate()
            assert server.process.wait(60) == 0
            log = list(map(json.loads, server.log.read_text().splitlines()))

    ended = Counter(line["id"] for line in log if line["message"] == "request")
    assert max(ended.values()) == 1
    assert len(ended) <= len(seen) + 1
    assert all(request_id in ended for _, request_id, _ in seen if request_id)
    assert [line for line in log if line["level"] == "ERROR"] == []

    fifth = len(footprints) // 5
    memory = []
    for n in range(5):
        part = footprints[n * fifth : (n + 1) * fifth]
        memory.append(round(statistics.median(mib for mib, _ in part), 1))
    statuses = Counter(line["status"] for line in log if "status" in line)
    print(f"{len(seen)} requests, by status {dict(statuses)}; MiB in each fifth of the time {memory}")
    assert {200, 400, 499} <= statuses.keys()
    assert memory[-1] <= 1.1 * memory[2]
