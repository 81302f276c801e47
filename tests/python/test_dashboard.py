"""The dashboard of a server that has traffic: its savings, its lists, and who may see them."""

import re

import pytest
from dashboard_page import (
    CALL_TOKENS,
    CALL_USD,
    KEYS,
    MARKUP,
    SETTINGS,
    all_it_is_told,
    chat,
    each_width,
    first_card,
    post,
    sign_in,
)
from playwright.sync_api import expect
from processes import TINY, eventually, reflexd
from stand_in import upstream

pytest_plugins = ["dashboard_browser"]

DECISIONS = 52
QUESTIONS = {"q": {"type": "choice", "instructions": MARKUP, "criteria": {"retry": None, "stop": None}}}


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def part(page, unit, source):
    return page.locator(f"#{unit}-parts .{source} span")


def seconds_in(figure):
    number, unit = figure.inner_text().split()
    return float(number) / {"ms": 1000, "s": 1}[unit]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = tmp_path_factory.mktemp("dashboard") / "config.toml"
    with upstream() as table:
        config.write_text(SETTINGS + table + KEYS)
        with reflexd(TINY / "llama", "--config", config) as server:
            for n in range(DECISIONS):
                post(server, "sk-ana", "/v1/systemone", state=str(n), questions=QUESTIONS)
            post(server, "sk-ops", "/v1/systemone", state="a", questions=QUESTIONS, model="local")
            for word in ["plain", "<b>bold</b>", "<b>bold</b>"]:
                chat(server, "sk-ana", f"Be {word}.")
            yield server


def test_a_wrong_key_shows_nothing(page, server):
    sign_in(page, server.url, "sk-wrong")
    expect(page.locator("#problem")).to_have_text("This server does not know that API key.")
    expect(page.locator("main")).to_be_hidden()


def test_a_busy_key_sees_its_savings_first_and_its_text_as_text(page, server):
    sign_in(page, server.url, "sk-ana")
    for _ in each_width(page, "busy"):
        expect(first_card(page)).to_have_id("savings")
        expect(page.locator("#tokens-note")).to_contain_text(f"0% of {DECISIONS} routed answers")
        expect(page.locator("#spent")).to_contain_text(f"Spent ${DECISIONS * CALL_USD:.2f}")
        expect(page.locator("#upstreams .state")).to_have_text("Healthy")
        expect(page.locator("#questions h3")).to_have_text([MARKUP])
        expect(page.locator("#questions")).to_contain_text("budget: 2%")
        expect(page.locator("#misses")).to_contain_text("The prompt changed")
        assert "While its options are new" not in page.inner_text("main")

    # The list has the last 50 of the key's 55 requests, with the newest first.
    expect(page.locator("#recent td:nth-child(2)")).to_have_text(["local"] * 3 + ["frontier"] * 47)
    expect(page.locator("#recent td").nth(2)).to_have_text(re.compile(r"^[\d.]+ m?s$"))
    assert "bold" not in all_it_is_told(server, "sk-ana")
    expect(page.locator("main img, main b, #tiers progress")).to_have_count(0)

    page.click("#questions-folded > summary")
    expect(page.locator("#questions-minor h3")).to_be_visible()
    expect(page.locator("#snippets")).to_be_hidden()
    page.click("#connect summary")
    expect(page.locator("#snippets")).to_be_visible()


def test_another_key_s_traffic_leaves_a_key_idle(page, server):
    sign_in(page, server.url, "sk-ben")
    expect(first_card(page)).to_have_id("connect")
    told = all_it_is_told(server, "sk-ben")
    assert "req_" not in told
    assert '"ana"' not in told


def test_an_operator_sees_every_key_and_no_one_s_text(page, server):
    page.emulate_media(color_scheme="dark")
    sign_in(page, server.url, "sk-ops")
    for _ in each_width(page, "operator"):
        expect(page.locator("#keys td:first-child")).to_have_text(["ana", "ops"])
        expect(page.locator("#requests td:last-child").nth(3)).to_have_text("ops")
        expect(page.locator("#upstreams")).to_contain_text(f"0 of {DECISIONS} calls failed")
        expect(page.locator("#misses")).to_contain_text("The prompt changed")
        expect(page.locator("#tiers progress")).to_have_count(2)
    told = all_it_is_told(server, "sk-ops")
    assert "bold" not in told
    assert "onerror" not in told


def test_the_savings_outlive_a_stop_and_a_crash(page, tmp_path):
    config = tmp_path / "config.toml"
    flags = ["--config", config, "--state-dir", tmp_path / "state"]
    delay_s = 1
    kept = 3
    with upstream(delay_s=delay_s) as table:
        config.write_text(SETTINGS + table.replace("output = 50", "cached_input = 1000, output = 50"))
        with reflexd(TINY / "llama", *flags) as server:
            cached = sum(cached_tokens(chat(server, "", "Be brief.")) for _ in range(2))
            for model in ["frontier"] + ["local"] * kept:
                post(server, "", "/v1/systemone", state="a", questions=QUESTIONS, model=model)
            server.process.terminate()
            assert server.process.wait() == 0

        with reflexd(TINY / "llama", *flags) as server:
            cached += sum(cached_tokens(chat(server, "", "Take your time.")) for _ in range(2))
            eventually(lambda: f'"cached_tokens":{cached},"timed' in all_it_is_told(server, ""))
            server.process.kill()

        with reflexd(TINY / "llama", *flags) as server:
            page.goto(server.url)
            for _ in each_width(page, "restarted"):
                expect(first_card(page)).to_have_id("savings")
                expect(page.locator("#recent")).to_be_hidden()
                expect(part(page, "tokens", "cache")).to_have_text(f"{cached:,}")
                expect(page.locator("#tokens")).to_have_text(f"{cached + kept * CALL_TOKENS:,}")
                expect(part(page, "usd", "cache")).to_have_text(re.compile(rf"^\${cached / 1000:.2f}$"))
                expect(part(page, "usd", "cascade")).to_have_text(f"${kept * CALL_USD:.4f}")
                assert seconds_in(part(page, "seconds", "cache")) > 0
                # The local answers took some of the time that they saved.
                assert 1.5 * delay_s < seconds_in(part(page, "seconds", "cascade")) < 1.5 * kept * delay_s


def test_the_dollars_of_a_turn_that_stays_local_count_once(page, tmp_path):
    config = tmp_path / "config.toml"
    with upstream() as table:
        config.write_text(SETTINGS + table)
        with reflexd(TINY / "llama", "--config", config) as server:
            replies = [chat(server, "", "Be brief.", model="auto", reflexd={"policy": "local"}) for _ in range(2)]
            page.goto(server.url)
            # The upstream has answered no turn yet, so the local model's counts stand in for its own.
            tokens = sum(reply["usage"]["total_tokens"] for reply in replies)
            expect(part(page, "tokens", "cascade")).to_have_text(f"{tokens:,}")
            expect(part(page, "tokens", "cache")).to_have_text(str(sum(map(cached_tokens, replies))))
            expect(part(page, "usd", "cascade")).to_have_text(re.compile(r"^\$0\.00[1-9]"))
            expect(part(page, "usd", "cache")).to_have_text("–")
            assert seconds_in(part(page, "seconds", "cache")) > 0


def test_nothing_is_shown_that_was_not_measured_or_priced(page):
    with reflexd(TINY / "llama") as server:
        # This prompt is too short to measure a speed on.
        replies = [post(server, "", "/v1/completions", prompt=list(range(10, 50)), max_tokens=1) for _ in range(2)]
        page.goto(server.url)
        expect(page.locator("#tokens")).to_have_text(str(cached_tokens(replies[1])))
        expect(page.locator("#seconds, #usd")).to_have_text(["–", "–"])
        assert "$" not in page.inner_text("main")


def test_shadows_forecast_is_folded_away_until_it_has_enough_answers(page, tmp_path):
    config = tmp_path / "config.toml"
    questions = {"q": {"type": "noul", "instructions": MARKUP}}
    with upstream() as table:
        config.write_text(f"{SETTINGS}policy = 'shadow'\n{table}")
        with reflexd(TINY / "llama", "--config", config) as server:
            for n in range(22):
                post(server, "", "/v1/systemone", state=str(n), questions=questions)
            page.goto(server.url)
            card = page.locator("#forecasts article")
            for _ in each_width(page, "shadow"):
                expect(card.locator("h3")).to_have_text(MARKUP)
                expect(card.locator("td:first-child")).to_have_text(["fast (5%)", "balanced (2%)", "quality (0.6%)"])
                # The first two answers came before the question had recurred.
                expect(card).to_contain_text("20 answered")
                expect(card).to_contain_text(f"$0.00 of ${20 * CALL_USD:.2f}")
                expect(page.locator("#forecasts-minor h3")).to_have_text("Questions that had not recurred")
                expect(page.locator("#forecasts-minor h3")).to_be_hidden()

            page.click("#questions summary")
            expect(page.locator("#questions summary")).to_contain_text("of the last 10 sampled")
            expect(page.locator("#questions details table").first).to_contain_text("yes10")
            expect(page.locator("#questions details svg")).to_be_visible()


def test_several_models_are_named_and_their_counters_may_restart(page, tmp_path):
    config = tmp_path / "config.toml"
    tables = [f"[[models]]\nname = '{name}'\nmodel = '{TINY / 'llama'}'\n" for name in ["coder", "completer"]]
    config.write_text(SETTINGS + "kv_memory = '8MiB'\n" + "".join(tables))
    with reflexd("coder", "--config", config) as server:
        for model in ["local", "completer"]:
            chat(server, "", "Be brief.", model=model)
        page.goto(server.url)
        for _ in each_width(page, "several"):
            expect(page.locator("#requests td:nth-child(2)")).to_have_text(["completer", "coder"])
            expect(page.locator("#tiers")).to_contain_text("completer: device")

        def status(**counts):
            return {"load": {"models": [{"name": name, "n": n} for name, n in counts.items()]}}

        before = status(busy=10, reloaded=900, unloaded=500)
        after = status(busy=11, reloaded=20, loaded=300)
        growth = "async (both) => (await import('/dashboard/throughput.js')).tokensSince('n', ...both)"
        assert page.evaluate(growth, [before, after]) == 321
