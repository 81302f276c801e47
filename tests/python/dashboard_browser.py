"""Fixtures for a page in headless Chromium, which must raise no error and reach no other host."""

import shutil

import pytest
from dashboard_page import OTHER_MACHINE
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = shutil.which("chromium")
        assert path, "these tests need chromium on the PATH"
        flags = ["--disable-quic", "--no-proxy-server", f"--host-resolver-rules=MAP {OTHER_MACHINE} 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def page(browser):
    faults = []
    urls = []

    def on_console(line):
        if "Content Security Policy" in line.text:
            faults.append(line.text)

    page = browser.new_page()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog))
    page.on("console", on_console)
    page.on("request", lambda sent: urls.append(sent.url))
    yield page
    page.close()
    assert faults == []
    assert urls
    for url in urls:
        assert url.startswith(("http://127.0.0.1:", f"http://{OTHER_MACHINE}:"))
        assert "sk-" not in url
