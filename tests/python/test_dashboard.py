"""The dashboard in headless Chromium. Screenshots go to the folder that SCREENSHOTS
names, if any.
"""

import json
import os
import re
import shutil
import urllib.request
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from processes import TINY, reflexd
from stand_in import upstream

MARKUP = "<img src=x onerror=alert(1)>"
KEYS = """
[[keys]]
name = "ana"
key = "sk-ana"
daily_budget_usd = 50

[[keys]]
name = "ops"
key = "sk-ops"
operator = true
"""
DECISIONS = 40
CALL_USD = 0.0105

expect.set_options(timeout=60_000)


def post(server, key, path, **body):
    headers = {"x-api-key": key, "content-type": "application/json"}
    request = urllib.request.Request(server.url + path, json.dumps(body).encode(), headers)
    urllib.request.urlopen(request).close()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = tmp_path_factory.mktemp("dashboard") / "config.toml"
    with upstream() as table:
        config.write_text(f"context = 4096\nencoder_model = 'none'\n{table}{KEYS}")
        with reflexd(TINY / "llama", "--config", config) as server:
            questions = {"q": {"type": "choice", "instructions": MARKUP, "criteria": {"retry": None, "stop": None}}}
            for n in range(DECISIONS):
                post(server, "sk-ana", "/v1/systemone", state=str(n), questions=questions)
            post(server, "sk-ops", "/v1/systemone", state="a", questions=questions, model="local")
            for word in ["plain", "<b>bold</b>"]:
                messages = [{"role": "system", "content": f"Be {word}. " + "Read files before you edit them. " * 9}]
                post(server, "sk-ana", "/v1/chat/completions", messages=messages, max_tokens=1)
            yield server


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = shutil.which("chromium")
        assert path, "these tests need chromium on the PATH"
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def page(browser, request):
    faults = []
    urls = []

    def on_console(line):
        if "Content Security Policy" in line.text:
            faults.append(line.text)

    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog))
    page.on("console", on_console)
    page.on("request", lambda sent: urls.append(sent.url))
    yield page
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{request.node.name}.png"), full_page=True)
    page.close()
    assert faults == []
    assert urls
    for url in urls:
        assert url.startswith("http://127.0.0.1:")
        assert "sk-" not in url


def sign_in(page, server, key):
    page.goto(server.url)
    page.fill("#key", key)
    page.click("#sign-in button")


def test_shadows_forecast_is_shown_for_each_budget(page, tmp_path):
    config = tmp_path / "config.toml"
    questions = {"q": {"type": "noul", "instructions": MARKUP}}
    with upstream() as table:
        config.write_text(f"context = 4096\nencoder_model = 'none'\npolicy = 'shadow'\n{table}")
        with reflexd(TINY / "llama", "--config", config) as server:
            for n in range(12):
                post(server, "", "/v1/systemone", state=str(n), questions=questions)
            page.goto(server.url)
            card = page.locator("#forecasts article").first
            expect(card.locator("h3")).to_have_text(MARKUP)
            expect(card.locator("td:first-child")).to_have_text(["fast (5%)", "balanced (2%)", "quality (0.6%)"])
            # The first two answers came before the question had recurred.
            expect(card).to_contain_text("10 answered")
            expect(card).to_contain_text(re.compile(r"\$0\.00 of \$0\.1[01]"))

            page.click("#questions summary")
            expect(page.locator("#questions summary")).to_contain_text("of the last 5 sampled")
            expect(page.locator("#questions details table").first).to_contain_text("yes5")
            expect(page.locator("#questions details svg")).to_be_visible()


def test_a_wrong_key_shows_nothing(page, server):
    sign_in(page, server, "sk-wrong")
    expect(page.locator("#problem")).to_have_text("This server does not know that API key.")
    expect(page.locator("main")).to_be_hidden()


def test_a_key_sees_its_figures_and_its_text_as_text(page, server):
    sign_in(page, server, "sk-ana")
    expect(page.locator("#kept-note")).to_contain_text(f"of {DECISIONS} decisions")
    expect(page.locator("#spent")).to_have_text(f"${DECISIONS * CALL_USD:.2f}")
    expect(page.locator("#questions h3")).to_have_text([MARKUP, f"While its options are new: {MARKUP}"])
    expect(page.locator("#questions")).to_contain_text("budget: 2%")
    expect(page.locator("#misses")).to_contain_text("The prompt changed")
    assert "bold" not in page.inner_text("main")
    expect(page.locator("main img, main b, #tiers progress")).to_have_count(0)


def test_an_operator_sees_every_key_and_no_one_s_text_on_a_narrow_dark_screen(page, server):
    page.set_viewport_size({"width": 400, "height": 800})
    page.emulate_media(color_scheme="dark")
    sign_in(page, server, "sk-ops")
    expect(page.locator("#keys td:first-child")).to_have_text(["ana", "ops"])
    expect(page.locator("#misses")).to_contain_text("The prompt changed")
    expect(page.locator("#tiers progress")).to_have_count(2)
    assert "bold" not in page.inner_text("main")
    assert "onerror" not in page.inner_text("main")
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_without_keys_the_boxes_try_a_prompt_and_a_decision(page):
    with reflexd(TINY / "llama", "--max-output-tokens", 20) as server:
        page.goto(server.url)
        for cached in ["0 of", "[1-9]\\d+ of"]:
            page.click("#prompt-form button")
            expect(page.locator("#reply .quiet").first).to_have_text(re.compile(f"^{cached}"))
        expect(page.locator("#hits")).to_have_text(re.compile(r"^4\d"))
        for word in ["plain", "<b>bold</b>"]:
            messages = [{"role": "system", "content": f"Be {word}. " + "Read files before you edit them. " * 9}]
            post(server, "any", "/v1/chat/completions", messages=messages, max_tokens=1)
        expect(page.locator("#misses ins").first).to_contain_text("<b>bold</b>")
        expect(page.locator("main b")).to_have_count(0)
        page.fill("#options", f"billing, {MARKUP}")
        page.click("#decision-form button")
        expect(page.locator("#verdict .share > :first-child")).to_have_text(["billing", MARKUP])
        page.fill("#options", ",")
        page.click("#decision-form button")
        expect(page.locator("#verdict .error")).to_contain_text("255")
    expect(page.locator("#problem")).to_contain_text("does not answer")
