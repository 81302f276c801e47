"""Starts the real binary, named by REFLEXD_BINARY, for tests that use the official OpenAI client."""

import os
import subprocess
import tempfile
from contextlib import contextmanager

import openai
import pytest


@contextmanager
def running(*arguments, launcher=(), device="cpu"):
    options = ["--port", "0", "--device", device]
    command = [*launcher, os.environ["REFLEXD_BINARY"], "serve", *options, *map(str, arguments)]
    with (
        tempfile.TemporaryDirectory() as state,
        subprocess.Popen([*command, "--state-dir", state], stderr=subprocess.PIPE, text=True) as server,
    ):
        try:
            log = ""
            for line in server.stderr:
                log += line
                if "listening on " in line:
                    break
            else:
                pytest.fail(f"the server did not start: {log}")
            # Strict validation checks every reply and chunk against the client's own types.
            url = line.split()[-1] + "/v1"
            with openai.OpenAI(base_url=url, api_key="unused", max_retries=0, _strict_response_validation=True) as api:
                yield api
        finally:
            server.kill()


@pytest.fixture(scope="session")
def serve():
    return running


@pytest.fixture(scope="session")
def client():
    with running("HuggingFaceTB/SmolLM2-135M-Instruct") as api:
        yield api
