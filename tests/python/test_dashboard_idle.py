"""The dashboard as a new user meets it: how to connect, and the boxes to try."""

import json
import os
import re
import subprocess
import tomllib

import pytest
from dashboard_page import KEYS, MARKUP, OTHER_MACHINE, SETTINGS, chat, each_width, first_card, sign_in
from playwright.sync_api import expect
from processes import TINY, reflexd

pytest_plugins = ["dashboard_browser"]

MODEL = str(TINY / "llama")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = tmp_path_factory.mktemp("dashboard") / "config.toml"
    config.write_text(SETTINGS + KEYS)
    with reflexd(MODEL, "--config", config) as server:
        yield server


def snippets(page, client):
    page.locator("#clients label", has_text=re.compile(f"^{client}$")).click()
    return page.locator("#snippets pre").all_text_contents()


def shell(script):
    variables = {"PATH": os.environ["PATH"], "REFLEXD_API_KEY": "sk-ben"}
    return subprocess.run(["bash", "-c", script], env=variables, capture_output=True, text=True, check=True).stdout


def test_an_idle_server_says_how_to_connect_and_shows_no_zeros(page, server):
    sign_in(page, server.url, "sk-ana")
    for _ in each_width(page, "idle"):
        expect(first_card(page)).to_have_id("connect")
        expect(page.locator("main > :visible")).to_have_count(3)
        expect(page.locator("#facts code")).to_have_text([server.url, f"{server.url}/v1", MODEL, "4096"])
        harnesses = {"Claude Code": "claude", "Pi": "pi", "OpenCode": "opencode", "Codex": "codex"}
        for client, harness in harnesses.items():
            assert snippets(page, client)[0] == f"reflexd launch {harness} --url {server.url}"
            assert "sk-ana" not in page.content()


def test_the_snippets_work_as_they_are(page, server):
    sign_in(page, server.url, "sk-ana")
    assert json.loads(shell(snippets(page, "curl")[0]))["object"] == "chat.completion"

    claude = 'claude() { echo "$ANTHROPIC_BASE_URL $ANTHROPIC_AUTH_TOKEN $CLAUDE_CODE_MAX_CONTEXT_TOKENS $*"; }\n'
    assert shell(claude + snippets(page, "Claude Code")[1]) == f"{server.url} sk-ben 4096 --model {MODEL}\n"
    claude = 'claude() { echo "$CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST"; }\n'
    assert shell(claude + snippets(page, "Claude Code")[1]) == "1\n"
    expect(page.locator("#snippets")).to_contain_text("larger --context")

    codex = tomllib.loads(snippets(page, "Codex")[1])
    assert codex["model_providers"][codex["model_provider"]]["base_url"] == f"{server.url}/v1"
    opencode = json.loads(snippets(page, "OpenCode")[1])
    assert opencode["provider"]["reflexd"]["models"][MODEL]["limit"]["context"] == 4096
    pi = json.loads(snippets(page, "Pi")[1])
    assert pi["providers"]["reflexd"]["models"][0]["id"] == MODEL


@pytest.mark.parametrize("host", ["127.0.0.1", OTHER_MACHINE])
def test_a_snippet_is_copied_with_the_address_that_the_browser_used(page, server, host):
    url = server.url.replace("127.0.0.1", host)
    sign_in(page, url, "sk-ana")
    snippets(page, "Codex")
    assert page.evaluate("'clipboard' in navigator") == (host != OTHER_MACHINE)
    button = page.locator("#snippets button").first
    button.click()
    expect(button).to_have_text("Copied")
    page.fill("#prompt", "")
    page.press("#prompt", "Control+V")
    expect(page.locator("#prompt")).to_have_value(f"reflexd launch codex --url {url}")


def test_each_model_can_be_chosen_while_none_is_loaded(page, server):
    def with_two_models(route):
        models = [{"name": name, "context": 512, "loaded": False} for name in ["large", "it's small"]]
        route.fulfill(json={**route.fetch().json(), "models": models, "load": None})

    sign_in(page, server.url, "sk-ops")
    expect(page.locator("main")).to_be_visible()
    page.route("**/dashboard/status", with_two_models)
    expect(page.locator("#model option")).to_have_text(["large", "it's small", "auto"])
    page.evaluate("document.getElementById('connect').open = true")
    page.select_option("#connect-model", "it's small")
    expect(page.locator("#not-loaded")).to_be_visible()
    arguments = shell('reflexd() { printf "%s|" "$@"; }\n' + snippets(page, "Pi")[0])
    assert arguments == f"launch|pi|it's small|--url|{server.url}|"
    page.unroute_all(behavior="ignoreErrors")


def test_without_keys_the_boxes_try_a_chat_turn_and_a_decision(page):
    with reflexd(MODEL, "--max-output-tokens", 20) as server:
        page.goto(server.url)
        for cached in ["0 of", "[1-9]\\d+ of"]:
            page.click("#prompt-form button:text('Send')")
            expect(page.locator("#reply .quiet").first).to_have_text(re.compile(f"^{cached}"))
        expect(page.locator("#reply")).to_contain_text("first token")
        expect(first_card(page)).to_have_id("savings")
        for word in ["plain", "<b>bold</b>"]:
            chat(server, "any", f"Be {word}.")
        expect(page.locator("#misses ins").first).to_contain_text("<b>bold</b>")

        for options, names in [("", ["yes", "no"]), (f"billing, {MARKUP}", ["billing", MARKUP])]:
            page.fill("#options", options)
            page.click("#decision-form button:text('Decide')")
            expect(page.locator("#verdict .share > :first-child")).to_have_text(names)
        for _ in each_width(page, "tried"):
            expect(page.locator("main img, main b")).to_have_count(0)
        page.fill("#options", ",")
        page.click("#decision-form button:text('Decide')")
        expect(page.locator("#verdict .error")).to_contain_text("255")
    expect(page.locator("#problem")).to_contain_text("does not answer")
