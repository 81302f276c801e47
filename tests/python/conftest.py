"""Servers for the tests that use the official OpenAI client."""

from contextlib import contextmanager

import openai
import pytest
from processes import reflexd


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
