"""Starts the server, and stops it."""

import dataclasses
import gc
import signal
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn

from jaxllm.engine.engine import Engine
from jaxllm.entrypoints.server.app import create_app
from jaxllm.entrypoints.server.async_engine import AsyncEngine
from jaxllm.entrypoints.server.replies import tool_format_of
from jaxllm.entrypoints.server.served import ServedModel
from jaxllm.grammars.constraint import vocabulary
from jaxllm.models.generation_config import GenerationConfig
from jaxllm.models.params import Params
from jaxllm.text import chat_template

DRAIN_SECONDS = 600  # for which running requests may go on after SIGTERM
MASK_TIMEOUT = 0.05  # seconds for which one client's grammar may hold up a step of the others


def run(
    params: Params,
    listener: socket.socket,
    *,
    name: str,
    api_key: str | None,
    tool_format: str | None,
    max_queued: int,
    on_ready: Callable[[], None],
    **options: Any,
) -> bool:
    """Serves until SIGTERM or Ctrl-C, and then lets the running requests finish.

    Returns False if the engine has failed.
    """
    vocabulary(params)  # raises now, and not at each request, if the tokenizer is missing
    assert params.tokenizer is not None
    tool_format = tool_format or tool_format_of(params.tokenizer.tool_template or "")
    # As in OpenAI's API, a request samples by default, and may go on to the context's end.
    defaults = params.generation_config.as_dict() | {"do_sample": True}
    defaults["max_new_tokens"] = 2**31 - 1
    params = dataclasses.replace(params, generation_config=GenerationConfig.from_dict(defaults))
    with ThreadPoolExecutor(1) as thread:  # an import of seconds, while the KV cache is allocated
        renderer = thread.submit(chat_template.renderer)
        engine = AsyncEngine(Engine(params, mask_timeout=MASK_TIMEOUT, **options), max_queued)
        renderer.result()  # or the first chat would import it, while other requests wait
    model = ServedModel(name, params, engine.engine.max_seq_len, tool_format)
    # A reply's head and body are two writes, and the second must not wait for the first's
    # acknowledgement. Connections inherit this.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def ready() -> None:
        # Compiling leaves so many objects that a full collection would stall every stream.
        gc.collect()
        gc.freeze()
        on_ready()

    def stop() -> None:
        server.should_exit = True

    app = create_app(engine, model, api_key, lambda _: engine.running(ready, stop))
    server = uvicorn.Server(
        uvicorn.Config(
            app,
            log_level="warning",
            loop="asyncio",  # uvloop holds the GIL while it sends, and so holds up the engine
            ws="none",
            lifespan="on",
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
    )
    # uvicorn raises the signal again as it returns, which would end the process with an error.
    signal.signal(signal.SIGTERM, lambda *_: stop())
    server.run([listener])
    return not engine.failed
