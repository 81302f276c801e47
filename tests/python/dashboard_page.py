"""What the dashboard's tests share. Screenshots go to the folder that SCREENSHOTS names, if any."""

import json
import os
import urllib.error
import urllib.request
from pathlib import Path

from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)>"
SETTINGS = "context = 4096\nencoder_model = 'none'\n"
KEYS = """
[[keys]]
name = "ana"
key = "sk-ana"
daily_budget_usd = 50

[[keys]]
name = "ben"
key = "sk-ben"

[[keys]]
name = "ops"
key = "sk-ops"
operator = true
"""
# The stand-in counts 1,000 tokens in at $10 a million, and 10 out at $50.
CALL_USD = 0.0105
CALL_TOKENS = 1010
# The browser finds this name on loopback, but trusts it no more than another machine.
OTHER_MACHINE = "reflexd.test"
WIDTHS = [1280, 375]

expect.set_options(timeout=30_000)


def post(server, key, path, status=200, **body):
    headers = {"x-api-key": key, "content-type": "application/json"}
    request = urllib.request.Request(server.url + path, json.dumps(body).encode(), headers)
    try:
        reply = urllib.request.urlopen(request)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        assert reply.status == status
        return json.load(reply)


def chat(server, key, text, **more):
    messages = [{"role": "system", "content": text + " Read files before you edit them." * 9}]
    return post(server, key, "/v1/chat/completions", messages=messages, max_tokens=1, **more)


def all_it_is_told(server, key):
    """What the page's routes say to a key, shown or not."""
    text = ""
    for path in ["/dashboard/status", "/dashboard/savings?hours=1"]:
        with urllib.request.urlopen(urllib.request.Request(server.url + path, headers={"x-api-key": key})) as reply:
            text += reply.read().decode()
    return text


def sign_in(page, url, key):
    page.goto(url)
    if page.evaluate("sessionStorage.getItem('key')"):
        page.click("#forget")
    page.fill("#key:visible", key)
    page.click("#sign-in button")


def each_width(page, name):
    """Yields on a desktop's screen and then on a phone's. The page must fit both."""
    for width in WIDTHS:
        page.set_viewport_size({"width": width, "height": 800})
        yield
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{width}.png"), full_page=True)


def first_card(page):
    return page.locator("main > :visible").first
