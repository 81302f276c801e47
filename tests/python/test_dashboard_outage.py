"""The dashboard while an upstream fails."""

from dashboard_page import KEYS, MARKUP, SETTINGS, all_it_is_told, chat, each_width, first_card, post, sign_in
from playwright.sync_api import expect
from processes import TINY, eventually, reflexd
from stand_in import upstream

pytest_plugins = ["dashboard_browser"]

QUESTIONS = {"q": {"type": "noul", "instructions": "Is it urgent?"}}
# This is too short for the server to find it in an error and take it out.
SECRET = "pin 4711"


def test_an_outage_leads_the_page_and_its_error_stays_with_its_key(page, tmp_path):
    config = tmp_path / "config.toml"
    errors = [(500, f"I choked on {SECRET} {MARKUP}")] * 3
    with upstream(errors=errors) as table:
        config.write_text(f"{SETTINGS}on_failure = 'degrade'\n{table}retries = 0\n{KEYS}")
        with reflexd(TINY / "llama", "--config", config) as server:
            for n in range(2):
                reply = post(server, "sk-ana", "/v1/systemone", state=f"{SECRET} {n}", questions=QUESTIONS)
                assert reply["answers"]["q"]["reflexd"]["degraded"]
            chat(server, "sk-ana", SECRET, model="frontier", status=502)

            sign_in(page, server.url, "sk-ana")
            for _ in each_width(page, "outage"):
                expect(first_card(page)).to_contain_text("frontier is down.")
                expect(page.locator("#upstreams .state")).to_have_text("Down")
                expect(page.locator(".last-error")).to_contain_text(f"I choked on {SECRET} {MARKUP}")
                expect(page.locator("#degraded, #lost")).to_have_text(["2", "1"])
                outcomes = page.locator("#requests td:nth-child(2)")
                expect(outcomes).to_have_text(["Failed (502)", "local, degraded", "local, degraded"])
                # A degraded answer saves nothing.
                expect(page.locator("#savings")).to_be_hidden()

            sign_in(page, server.url, "sk-ben")
            expect(page.locator(".last-error")).to_contain_text("frontier answered 500")
            expect(page.locator("#owed")).to_be_hidden()
            page.click("#decision-form button:text('Decide')")
            expect(page.locator("#verdict")).to_contain_text("Degraded: frontier was skipped")
            assert SECRET not in page.content()
            for key in ["sk-ben", "sk-ops"]:
                assert SECRET not in all_it_is_told(server, key)


def test_an_upstream_that_refuses_a_call_is_healthy_again_after_the_next(page, tmp_path):
    config = tmp_path / "config.toml"
    with upstream(errors=[(401, f"No key for {SECRET}")]) as table:
        config.write_text(SETTINGS + table)
        with reflexd(TINY / "llama", "--config", config) as server:
            page.goto(server.url)
            state = page.locator("#upstreams .state")
            expect(state).to_have_text("Not called yet")
            chat(server, "", SECRET, model="frontier", cache_salt="mine", status=502)
            expect(state).to_have_text("Last call failed")
            # Not even its own key is told what was said of a salted request.
            assert SECRET not in all_it_is_told(server, "")

            page.select_option("#model", "frontier")
            page.click("#prompt-form button:text('Send')")
            expect(page.locator("#reply")).to_contain_text("From above. " * 4)
            expect(page.locator("#reply")).to_contain_text("Answered by frontier (pinned) for $0.0105")
            expect(state).to_have_text("Healthy")
            expect(page.locator("#upstreams")).to_contain_text("1 of 2 calls failed")
            expect(page.locator(".last-error")).to_contain_text("frontier answered 401")


def test_refused_requests_are_no_outage(tmp_path):
    config = tmp_path / "config.toml"
    with upstream(errors=[(400, "That is not allowed")] * 3) as table:
        config.write_text(SETTINGS + table)
        with reflexd(TINY / "llama", "--config", config) as server:
            for _ in range(3):
                chat(server, "", "Hi", model="frontier", status=400)
            assert '"state":"failing","calls":3,"failures":3' in all_it_is_told(server, "")


def test_the_cached_tokens_of_a_degraded_answer_are_no_saving(tmp_path):
    config = tmp_path / "config.toml"
    with upstream(errors=[(500, "Broken")] * 3) as table:
        config.write_text(f"{SETTINGS}on_failure = 'degrade'\n{table}retries = 0\n")
        with reflexd(TINY / "llama", "--config", config) as server:
            for _ in range(2):
                assert chat(server, "", "Be brief.", model="auto")["reflexd"]["degraded"]
            usage = chat(server, "", "Be brief.")["usage"]
            cached = usage["prompt_tokens_details"]["cached_tokens"]
            booked = f'"prompt_tokens":{usage["prompt_tokens"]},"cached_tokens":{cached},"timed'
            eventually(lambda: booked in all_it_is_told(server, ""))
