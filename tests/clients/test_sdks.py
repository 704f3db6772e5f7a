"""The openai and anthropic SDKs with nothing but a limited client, against a mock on loopback."""

import asyncio
import contextlib
import json
import threading
import time
from collections import Counter
from datetime import UTC, datetime

import anthropic
import httpx2
import openai
import pytest

from scripted_server import Reply, ScriptedServer
from simulation import Leaky
from support import real_time, until
from throttle import RateLimiter
from throttle.clients.httpx2 import AsyncTransport, Transport, attach

ASK = {"model": "mock", "max_tokens": 9, "messages": [{"role": "user", "content": "Hello"}]}
JSON = {"Content-Type": "application/json"}


class OpenAI:
    sync, asynchronous = openai.OpenAI, openai.AsyncOpenAI
    event = b'data: {"id": "first"}\n\n'

    def create(client, **options):
        return client.chat.completions.create(**ASK | options)

    def headers(limit, remaining, reset):
        roles = {"limit": limit, "remaining": remaining, "reset": f"{reset * 1000:.0f}ms"}
        return {f"x-ratelimit-{role}-tokens": value for role, value in roles.items()}


class Anthropic:
    sync, asynchronous = anthropic.Anthropic, anthropic.AsyncAnthropic
    event = b'event: message_stop\ndata: {"type": "message_stop"}\n\n'

    def create(client, **options):
        return client.messages.create(**ASK | options)

    def headers(limit, remaining, reset):
        moment = datetime.fromtimestamp(int(time.time() + reset) + 1, UTC)
        roles = {"limit": limit, "remaining": remaining, "reset": f"{moment:%Y-%m-%dT%H:%M:%SZ}"}
        return {f"anthropic-ratelimit-tokens-{role}": value for role, value in roles.items()}


def options_for(server):
    return {"base_url": server.url, "api_key": "dummy", "max_retries": 0}


@pytest.mark.parametrize("sdk", [OpenAI, Anthropic])
def test_a_batch_that_is_bound_by_tokens_loses_nothing(sdk):
    bucket, lock = Leaky(30_000, 1), threading.Lock()

    def script(request):
        with lock:
            now, tokens = real_time(), 300 + 200 * (len(server.requests) % 3)
            fits = bucket.standing(now)[0] + tokens <= bucket.size
            bucket.spend(now, tokens * fits)
            used, reset = bucket.standing(now)
        headers = JSON | sdk.headers(bucket.size, int(bucket.size - used), reset)
        return Reply(200 if fits else 429, headers, json.dumps({"id": "done"}).encode())

    async def batch():
        http_client = httpx2.AsyncClient(transport=AsyncTransport())
        async with sdk.asynchronous(http_client=http_client, **options_for(server)) as client:
            return await asyncio.gather(*(sdk.create(client) for _ in range(150)))

    with ScriptedServer(script) as server:
        assert [each.id for each in asyncio.run(batch())] == ["done"] * 150
    assert len(server.requests) <= 152


@pytest.mark.parametrize("sdk", [OpenAI, Anthropic])
def test_a_stream_keeps_its_slot_until_it_is_closed(sdk):
    limiter, release = RateLimiter(learn=True, max_in_flight=1), threading.Event()

    def events():
        yield sdk.event
        release.wait(9)

    http_client = httpx2.Client(transport=Transport(limiter, key=None))
    with (
        ScriptedServer([Reply(200, {"Content-Type": "text/event-stream"}, events())]) as server,
        sdk.sync(http_client=http_client, **options_for(server)) as client,
    ):
        with sdk.create(client, stream=True) as stream:
            assert (bool(next(stream)), limiter.status().in_flight) == (True, 1)
        assert limiter.status().in_flight == 0
        release.set()


def test_an_sdks_own_retries_pay_too():
    limiter = RateLimiter(9, 60)
    http_client = httpx2.Client(transport=Transport(limiter, key=None))
    with ScriptedServer([Reply(500, {"retry-after-ms": "1"}), Reply(200, JSON, b"{}")]) as server:
        options = options_for(server) | {"max_retries": 1}
        with openai.OpenAI(http_client=http_client, **options) as client:
            OpenAI.create(client)
    assert limiter.remaining_requests() == 7


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("sdk", [OpenAI, Anthropic])
def test_two_models_with_limits_of_their_own_are_each_used(sdk, stream):
    cost, seconds = 500, 6
    buckets, lock = {"tight": Leaky(4000, 2), "roomy": Leaky(12_000, 2)}, threading.Lock()
    served = Counter()

    def script(request):
        model = json.loads(request.body)["model"]
        with lock:
            bucket, now = buckets[model], real_time()
            if fits := bucket.standing(now)[0] + cost <= bucket.size:
                bucket.spend(now, cost)
            served[model] += fits
            used, reset = bucket.standing(now)
        headers = sdk.headers(bucket.size, int(bucket.size - used), reset)
        if fits and stream:
            return Reply(200, headers | {"Content-Type": "text/event-stream"}, [sdk.event])
        return Reply(200 if fits else 429, headers | JSON, b"{}")

    async def caller(client, model):
        while True:
            reply = await sdk.create(client, model=model, stream=stream)
            assert not stream or [each async for each in reply]

    async def main(server):
        http = attach(httpx2.AsyncClient())
        async with sdk.asynchronous(**options_for(server), http_client=http) as client:
            tasks = [asyncio.create_task(caller(client, model)) for model in [*buckets] * 4]
            await until(lambda: served["tight"] > 1 < served["roomy"], 60)
            failed, _ = await asyncio.wait(tasks, timeout=seconds)
            [each.cancel() for each in tasks]
            await asyncio.wait(tasks)
            assert not failed

    with ScriptedServer(script) as server:
        asyncio.run(main(server))
    for model, bucket in buckets.items():
        assert served[model] * cost >= 0.9 * bucket.size / bucket.window * seconds


@pytest.mark.parametrize(
    ("statuses", "sent", "succeeds"),
    [([500, 529], 3, True), ([429] * 3, 4, True), ([429] * 99, 6, False)],
)
@pytest.mark.parametrize("sdk", [OpenAI, Anthropic])
def test_an_sdk_keeps_its_retries_and_does_not_multiply_ours(sdk, clock, statuses, sent, succeeds):
    replies = [Reply(each, JSON | {"retry-after-ms": 1}, b"{}") for each in statuses]
    http = attach(httpx2.Client(), RateLimiter(learn=True, clock=clock), retries=0)
    with ScriptedServer([*replies, Reply(200, JSON, b"{}")]) as server:
        options = options_for(server) | {"max_retries": 5, "http_client": http}
        errors = () if succeeds else (openai.RateLimitError, anthropic.RateLimitError)
        with sdk.sync(**options) as client, contextlib.suppress(*errors):
            sdk.create(client)
    assert len(server.requests) == sent
