"""The thread between the server and its engine, on a stand-in for the engine."""

import asyncio
from unittest import mock

import pytest

import jaxllm
from jaxllm.entrypoints.server.async_engine import AsyncEngine, stream_interval
from jaxllm.entrypoints.server.errors import ApiError
from jaxllm.outputs import Update


def test_a_failed_engine_ends_its_requests_and_takes_no_more(caplog):
    inner = mock.Mock(busy=True, **{"add.return_value": 0, "step.side_effect": MemoryError})
    engine, stop = AsyncEngine(inner, max_queued=4), mock.Mock()

    async def serve():
        async with engine.running(mock.Mock(), stop):
            job = await engine.submit(["a"], jaxllm.Sampling())
            with pytest.raises(ApiError) as running:
                await anext(engine.updates(job))
            with pytest.raises(ApiError) as later:
                await engine.submit(["b"], jaxllm.Sampling())
        return running.value.status, later.value.status

    assert asyncio.run(serve()) == (500, 503)
    assert stop.call_count == 1 and "MemoryError" in caplog.text


def test_an_update_that_comes_before_its_id_is_kept():
    engine = AsyncEngine(mock.Mock(**{"add.return_value": 7}), max_queued=4)
    update = Update(request_id=7, sample=0, text="a", token_ids=[97], completion=None)

    async def first():
        engine._deliver([update])
        return await anext(engine.updates(await engine.submit(["a"], jaxllm.Sampling())))

    assert asyncio.run(first()) == (0, update)


def test_chunks_grow_with_the_tokens_of_a_launch():
    assert list(map(stream_interval, (0, 64, 65, 256, 4096))) == [1, 1, 2, 4, 4]
