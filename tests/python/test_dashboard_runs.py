"""The dashboard's list of runs, in a real browser."""

from dashboard_page import KEYS, MARKUP, SETTINGS, each_width, post, sign_in
from playwright.sync_api import expect
from processes import TINY, reflexd

pytest_plugins = ["dashboard_browser"]


def test_a_key_pages_opens_and_deletes_its_runs_and_an_operator_sees_no_text(page, tmp_path):
    config = tmp_path / "reflexd.toml"
    config.write_text("store_trajectories = true\n" + SETTINGS + KEYS)
    with reflexd(TINY / "llama", "--config", config) as server:

        def speak(text, **names):
            messages = [{"role": "user", "content": text}]
            post(server, "sk-ana", "/v1/chat/completions", messages=messages, max_tokens=1, reflexd=names)

        for number in range(11):
            speak(f"Count to {number}.", task="counting")
        name = f"{MARKUP}/?#"
        speak(f"private {MARKUP}", run=name, task=MARKUP)
        post(server, "sk-ana", "/v1/feedback", run=name, reward=0.25, note=f"private note {MARKUP}")
        rows = page.locator("#runs tr:has(td)")

        sign_in(page, server.url, "sk-ben")
        expect(page.locator("#runs")).to_have_text("There are no such runs.")

        sign_in(page, server.url, "sk-ops")
        rows.first.get_by_role("button").click()
        expect(page.locator("#run")).to_contain_text("Only the key that made this run sees its text.")
        expect(rows.first).to_contain_text("0.25")
        assert "private" not in page.content()
        expect(page.get_by_role("button", name="Delete")).to_have_count(0)

        sign_in(page, server.url, "sk-ana")
        expect(rows).to_have_count(10)
        page.click("#older-runs")
        expect(rows).to_have_count(2)
        expect(rows.last).to_contain_text("Count to 0.")
        page.fill("#run-task", MARKUP)
        expect(rows).to_have_count(1)

        rows.first.get_by_role("button").click()
        for _ in each_width(page, "runs"):
            expect(page.locator("#run")).to_contain_text(f"private note {MARKUP}")
            expect(page.locator("#run article").first).to_contain_text(f"private {MARKUP}")
        expect(page.locator("#stored img")).to_have_count(0)

        page.get_by_role("button", name="Delete").click()
        page.get_by_role("button", name="Delete for good").click()
        expect(page.locator("#runs")).to_have_text("There are no such runs.")


def test_the_advice_card_shows_a_key_s_own_findings_as_text(page, tmp_path):
    config = tmp_path / "reflexd.toml"
    config.write_text("store_trajectories = true\n" + SETTINGS + KEYS)
    with reflexd(TINY / "llama", "--config", config) as server:

        def speak(minute):
            system = f"{MARKUP} It is 9:{minute}.\n" + "Keep each change small.\n" * 12
            messages = [{"role": "system", "content": system}, {"role": "user", "content": "Go on."}]
            post(server, "sk-ana", "/v1/chat/completions", messages=messages, max_tokens=1, reflexd={"task": MARKUP})

        speak(10)
        sign_in(page, server.url, "sk-ana")
        findings = page.locator("#findings")
        expect(findings).to_have_text("No waste was found in the ledger and your latest 1 run.")

        for minute in range(11, 15):
            speak(minute)
        page.get_by_role("button", name="Look again").click()
        for _ in each_width(page, "advice"):
            expect(findings).to_contain_text("Changing text in the system prompt spoils the cache.")
            expect(findings).to_contain_text(f"the task {MARKUP}")
        expect(findings.locator("img")).to_have_count(0)

        sign_in(page, server.url, "sk-ops")
        expect(findings).to_have_text("No waste was found in the ledger and your latest 0 runs.")
