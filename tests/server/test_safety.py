"""Keys, limits, clients that misbehave, and stopping."""

import asyncio
import json
import random
import signal
import socket

import httpx2
import pytest

from tests.server.conftest import KEY, metric, serving, wait_until_idle

pytestmark = pytest.mark.slow

LONG = {"prompt": "x", "max_tokens": 250, "ignore_eos": True}


@pytest.mark.parametrize("path", ["/v1/models", "/metrics", "/tokenize", "/health/../metrics"])
@pytest.mark.parametrize("given", [b"", b"Bearer wrong", b"Basic a-key", "Bearer é".encode()])
def test_the_key_guards_all_but_health(server, path, given):
    response = server.http.get(path, headers={"Authorization": given})
    assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    assert server.http.get("/health", headers={"Authorization": given}).status_code == 200


def test_a_body_of_unannounced_size(server):
    pieces = (b" " * 2**20 for _ in range(5))
    assert server.http.post("/v1/completions", content=pieces).status_code == 413


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(server, stream):
    wait_until_idle(server)
    before = metric(server, "generated_tokens_total")
    with connect(server, LONG | {"n": 128, "stream": stream}):
        while not metric(server, "pages_in_use"):
            pass
    wait_until_idle(server)
    assert metric(server, "generated_tokens_total") - before < 128 * 250


def test_a_client_that_does_not_read_stalls_nobody(server):
    with connect(server, LONG | {"n": 8, "stream": True, "logprobs": 0}):
        while not metric(server, "sequences"):
            pass
        assert server.http.post("/v1/completions", json={"prompt": "y"}).status_code == 200
        wait_until_idle(server)


def test_500_clients(server):
    good = {"prompt": "Hello", "max_tokens": 8, "temperature": 0}
    expected = server.http.post("/v1/completions", json=good).json()["choices"][0]["text"]
    bad = [b"{", b"\xff", b"[]", b'{"prompt": 1}', b'{"prompt": []}', b"[" * 100_000]

    async def client(http, rng):
        await asyncio.sleep(rng.random())
        match rng.choice(["good", "good", "bad", "leaves", "breaks off"]):
            case "good":
                response = await http.post("/v1/completions", json=good)
                assert response.json()["choices"][0]["text"] == expected
            case "bad":
                response = await http.post("/v1/completions", content=rng.choice(bad))
                assert (response.status_code, list(response.json())) == (400, ["error"])
            case kind:
                with connect(server, LONG | {"stream": rng.random() < 0.5}, kind == "breaks off"):
                    await asyncio.sleep(rng.random() / 5)

    async def crowd():
        headers = {
            "Authorization": f"Bearer {KEY}",
            "content-type": "application/json",
            "connection": "close",
        }
        options = {
            "headers": headers,
            "limits": httpx2.Limits(),
            "timeout": 300,
            "trust_env": False,
        }
        async with httpx2.AsyncClient(base_url=server.url, **options) as http:
            await asyncio.gather(*(client(http, random.Random(seed)) for seed in range(500)))

    asyncio.run(crowd())
    wait_until_idle(server)


def test_a_full_queue_and_sigterm(served, tmp_path):
    with serving(served.path, tmp_path / "log", "--max-queued", "64") as server:
        with server.http.stream(
            "POST", "/v1/completions", json=LONG | {"n": 64, "stream": True}
        ) as running:
            refused = server.http.post("/v1/completions", json=LONG | {"n": 64})
            assert (refused.status_code, refused.json()["error"]["type"]) == (
                429,
                "rate_limit_error",
            )
            server.process.send_signal(signal.SIGTERM)
            events = running.read().decode()
        assert events.count('"finish_reason": "length"') == 64 and events.endswith("[DONE]\n\n")
        assert server.process.wait() == 0


def connect(server, body, cut=False):
    """Sends a request, or most of one, and reads nothing."""
    text, connection = json.dumps(body), socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", httpx2.URL(server.url).port))
    head = f"Host: x\r\nAuthorization: Bearer {KEY}\r\nContent-Type: application/json"
    head += f"\r\nContent-Length: {len(text)}"
    connection.sendall(
        f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{text[: -5 if cut else None]}".encode()
    )
    return connection
