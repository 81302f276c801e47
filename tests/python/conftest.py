"""Servers for the tests that use the official OpenAI client."""

from contextlib import contextmanager

import openai
import pytest
from processes import reflexd


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A test that is skipped has checked nothing, so it fails."""
    return failed_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return failed_if_skipped((yield))


def failed_if_skipped(report):
    if report.skipped:
        report.outcome = "failed"
        report.longrepr = f"no test may be skipped or expected to fail: {report.longrepr}"
        vars(report).pop("wasxfail", None)
    return report


@contextmanager
def running(*arguments, **options):
    # Strict validation checks every reply and chunk against the client's own types.
    settings = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
    with reflexd(*arguments, **options) as server, openai.OpenAI(base_url=server.url + "/v1", **settings) as api:
        yield api


@pytest.fixture(scope="session")
def serve():
    return running


@pytest.fixture(scope="session")
def client():
    with running("HuggingFaceTB/SmolLM2-135M-Instruct") as api:
        yield api
