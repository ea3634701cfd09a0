"""The routes."""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from jaxllm.entrypoints.server import bodies, responses, tokenization, workers
from jaxllm.entrypoints.server.async_engine import AsyncEngine, Job
from jaxllm.entrypoints.server.chat import Chat
from jaxllm.entrypoints.server.completions import Completions
from jaxllm.entrypoints.server.errors import ApiError, as_json, refusing
from jaxllm.entrypoints.server.guards import Guards
from jaxllm.entrypoints.server.metrics import registry_of
from jaxllm.entrypoints.server.protocol import ChatRequest, CompletionRequest
from jaxllm.entrypoints.server.served import ServedModel

JSON = "application/json"

_watchers: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly


def create_app(
    engine: AsyncEngine, model: ServedModel, api_key: str | None, lifespan: Any
) -> FastAPI:
    app = FastAPI(title="jaxllm", openapi_url=None, lifespan=lifespan)
    app.add_middleware(Guards, api_key=api_key)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    registry, created = registry_of(engine), int(time.time())
    card = {"id": model.name, "object": "model", "created": created, "owned_by": "jaxllm"}

    async def read[T](request: Request, handle: Callable[[dict[str, Any]], T]) -> T:
        """FastAPI would parse and validate the body in the event loop, and without limits."""

        def work(raw: bytes) -> T:
            body = bodies.parse(raw, request.headers.get("content-type", ""))
            model.check_name(body.get("model"))
            with refusing():
                return handle(body)

        raw = await request.body()
        return await workers.by_size(len(raw), work, raw)

    async def generate(
        request: Request, translate: Callable[[dict[str, Any]], responses.Route]
    ) -> Response:
        engine.check_room(1)
        route = await read(request, translate)
        job = await engine.submit(route.prompts, route.sampling)
        _watchers.add(watcher := asyncio.create_task(_cancel_on_leaving(request, engine, job)))
        watcher.add_done_callback(_watchers.discard)
        head = {
            "id": f"{route.prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model.name,
        }
        if not route.body.stream:
            return await responses.whole(route, engine.updates(job), head)
        events = responses.events(route, engine.updates(job), head)
        return StreamingResponse(events, media_type="text/event-stream")

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(request, lambda body: Chat(bodies.validate(ChatRequest, body), model))

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(
            request, lambda body: Completions(bodies.validate(CompletionRequest, body), model)
        )

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        text = await read(request, lambda body: bodies.dumps(tokenization.tokenize(body, model)))
        return Response(text, media_type=JSON)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await read(request, lambda body: as_json(tokenization.detokenize(body, model)))

    @app.get("/v1/models")
    async def models() -> Response:
        return as_json({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        model.check_name(name)
        return as_json(card)

    @app.get("/health")
    async def health() -> Response:
        if engine.failed or not engine.ready:
            raise ApiError(
                503, "The engine has failed." if engine.failed else "The engine is warming up."
            )
        return as_json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return app


async def _cancel_on_leaving(request: Request, engine: AsyncEngine, job: Job) -> None:
    """The server also reports a disconnect once the response has been sent, whatever it was."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    engine.cancel(job)


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = ApiError(error.status_code, error.detail).response()
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, ClientDisconnect):
        error = ApiError(400, "The body broke off.")
    elif not isinstance(error, ApiError):  # a bug, whose traceback the server logs
        error = ApiError(500, "The server has failed on this request.")
    return error.response()
