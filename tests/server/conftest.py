import contextlib
import json
import logging
import os
import re
import subprocess
import sys
import threading
import time
import types
from unittest import mock

import httpx2
import jax
import openai
import pytest
import uvicorn

import jaxllm
from jaxllm.entrypoints.cli import serve
from jaxllm.entrypoints.server import run
from jaxllm.text.tokenizer import Tokenizer
from tests import models

KEY = "a-key"
TOOLS = "{% for tool in tools or [] %}<tool_call>{{ tool.function.name }}{% endfor %}"
CALLS = (
    "{% for m in messages %}{% for c in m.tool_calls or [] %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
)
SIZES = ["--max-batch-size", "8", "--max-num-tokens", "32", "--page-size", "8"]
FLAGS = ["--served-model-name", "tiny", "--max-queued", "512"]


@pytest.fixture(scope="session")
def served(params, tmp_path_factory):
    """The tiny model with an end token, and with a template that takes tools."""
    files = params.tokenizer.files
    settings = json.loads(files["tokenizer_config.json"])
    settings["chat_template"] = TOOLS + CALLS + models.TEMPLATE
    tokenizer = Tokenizer(files | {"tokenizer_config.json": json.dumps(settings).encode()})
    own = models.with_defaults(params, eos_token_id=models.EOS).replace(tokenizer=tokenizer)
    jaxllm.save(own, path := tmp_path_factory.mktemp("served"), format="hf")
    return types.SimpleNamespace(params=own, path=path)


@contextlib.contextmanager
def clients(log, alive):
    """Waits until the server that writes this log is ready."""
    while "Ready." not in log.read_text():
        assert alive(), log.read_text()
        time.sleep(0.1)
    url = re.search(r"Listening on (http://127.0.0.1:\d+)", log.read_text())[1]
    options = {"base_url": url, "trust_env": False, "timeout": 300}
    with httpx2.Client(**options, headers={"Authorization": f"Bearer {KEY}"}) as http:
        client = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key=KEY,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        yield types.SimpleNamespace(url=url, http=http, client=client)


@contextlib.contextmanager
def serving(model, log, *flags):
    """Runs the command in a process of its own, on a free port of the loopback address."""
    command = [sys.executable, "-m", "jaxllm", "serve", model, "--port", "0", *SIZES, *flags]
    env = os.environ | {"JAXLLM_API_KEY": KEY, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    with log.open("w") as file, subprocess.Popen(command, stderr=file, env=env) as process:
        try:
            with clients(log, lambda: process.poll() is None) as running:
                running.process = process
                yield running
        finally:
            process.kill()
    assert "Traceback" not in log.read_text(), log.read_text()


@contextlib.contextmanager
def serving_here(model, log, *flags):
    """Runs the command in a thread, where a debugger and a measure of coverage can see it."""
    args = [str(model), "--port", "0", "--api-key", KEY, "--quiet", *SIZES, *flags]
    thread = threading.Thread(
        target=lambda: serve.serve.main(args, standalone_mode=False), daemon=True
    )
    servers, handler = [], logging.FileHandler(log)
    loggers = [logging.getLogger(name) for name in ("asyncio", "jaxllm", "uvicorn.error")]

    def start(config):
        for logger in loggers:  # only now, since uvicorn's config has removed earlier handlers
            logger.addHandler(handler)
        servers.append(uvicorn.Server(config))
        return servers[0]

    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    with (
        log.open("a", buffering=1) as file,
        mock.patch.object(serve, "tell", lambda line: print(line, file=file)),
        mock.patch.object(run, "signal"),  # only the main thread may set a handler
        mock.patch.object(run, "uvicorn", mock.Mock(Config=uvicorn.Config, Server=start)),
    ):
        thread.start()
        try:
            with clients(log, thread.is_alive) as running:
                running.uvicorn = servers[0]
                yield running
        finally:
            for server in servers:
                server.should_exit = True
            thread.join(timeout=60)
            for logger in loggers:
                logger.removeHandler(handler)
            handler.close()
    assert "Traceback" not in log.read_text(), log.read_text()


@pytest.fixture(scope="session")
def server(served, tmp_path_factory):
    with serving(served.path, tmp_path_factory.mktemp("server") / "log", *FLAGS) as running:
        yield running


def metric(server, name):
    return float(re.search(rf"^jaxllm_{name} (.*)", server.http.get("/metrics").text, re.M)[1])


def wait_until_idle(server):
    deadline = time.monotonic() + 120
    while metric(server, "sequences") or metric(server, "pages_in_use"):
        assert time.monotonic() < deadline, server.http.get("/metrics").text
        time.sleep(0.05)
