"""`attach`, on clients that are set up as people have them."""

import asyncio
import io
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import grpc
import hishel.httpx
import hishel.requests
import httpx
import httpx2
import pytest
import requests
import requests_cache
from requests.adapters import HTTPAdapter

from scripted_server import Reply
from throttle import LimiterRuleInvalidError, RateLimiter, rate_limited
from throttle.clients import botocore as for_botocore
from throttle.clients import httpx as for_httpx
from throttle.clients import httpx2 as for_httpx2
from throttle.clients import requests as for_requests
from throttle.clients.aiohttp import middleware

BUSY = Reply(429, {"Retry-After": "0.01"})
each_httpx = pytest.mark.parametrize(
    ("library", "ours"), [(httpx, for_httpx), (httpx2, for_httpx2)]
)


@each_httpx
def test_httpx_keeps_its_proxy_and_mounts_and_all_pay(serve, library, ours):
    proxy, limiter = serve(), RateLimiter(9, 60)
    mounts = {"http://mock.test": library.MockTransport(lambda request: library.Response(204))}
    with ours.attach(library.Client(proxy=proxy.url, mounts=mounts), limiter, key=None) as client:
        assert client.get("http://mock.test").status_code == 204
        assert client.get("http://127.0.0.1:1/behind").text == "fine"
        with pytest.raises(LimiterRuleInvalidError, match="attach it once"):
            ours.attach(client)
    assert (proxy.requests[0].path, limiter.remaining_requests()) == (
        "http://127.0.0.1:1/behind",
        7,
    )


@each_httpx
def test_entering_a_client_reaches_its_own_transport(library, ours):
    class Inner(library.BaseTransport, library.AsyncBaseTransport):
        def __enter__(self):
            entered.append("sync")

        async def __aenter__(self):
            entered.append("async")

    async def main():
        async with ours.attach(library.AsyncClient(transport=Inner())):
            pass

    entered = []
    with ours.attach(library.Client(transport=Inner())):
        asyncio.run(main())
    assert entered == ["sync", "async"]


def test_requests_keeps_its_adapters_and_those_mounted_later_pay_too(serve):
    class Own(HTTPAdapter):
        def send(self, request, **options):
            used.append(self)
            return super().send(request, **options)

    server, limiter, used, adapters = serve(), RateLimiter(9, 60), [], [Own(), Own()]
    with requests.Session() as session:
        session.mount(f"{server.url}/early", adapters[0])
        assert for_requests.attach(session, limiter, key=None) is session
        session.mount(f"{server.url}/late", adapters[1])
        assert all(session.get(server.url + path).ok for path in ("/early", "/late", "/"))
        with pytest.raises(LimiterRuleInvalidError, match="attach it once"):
            for_requests.attach(session)
    assert (used, limiter.remaining_requests()) == (adapters, 6)


@pytest.mark.parametrize("ours", [for_httpx, for_httpx2, for_requests, for_botocore])
def test_what_is_no_such_client_is_refused(ours):
    with pytest.raises(TypeError, match="client is a"):
        ours.attach("a client")


def test_an_unknown_option_is_refused_and_leaves_the_client_as_it_was():
    with httpx.Client() as client:
        with pytest.raises(TypeError, match="max_weight= is no option"):
            for_httpx.attach(client, max_weight=1)
        assert for_httpx.attach(client) is client


def test_a_clients_own_limiter_has_a_name(serve, events):
    with for_httpx.attach(httpx.Client()) as client:
        client.get(serve().url)
    assert [each.name for each in events] == ["httpx client"]


@pytest.mark.parametrize(("details", "times"), [("slow down", 3), ("message larger than max", 1)])
def test_grpcs_resource_exhausted_is_a_refusal(clock, details, times):
    def refuse(request, context):
        calls.append(request)
        context.set_trailing_metadata([("grpc-retry-pushback-ms", "7000")])
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, details)

    calls, handlers = [], {"call": grpc.unary_unary_rpc_method_handler(refuse)}
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, [grpc.method_handlers_generic_handler("mock", handlers)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        limited = rate_limited(learn=True, mode="block", retries=2, clock=clock)
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel, pytest.raises(grpc.RpcError):
            limited(lambda: channel.unary_unary("/mock/call")(b""))()
        server.stop(0).wait()
    assert (len(calls), clock.now()) == (times, 7 * (times - 1))


@pytest.mark.parametrize("cache", ["requests-cache", "hishel", "hishel for requests"])
def test_a_cached_reply_teaches_nothing(serve, clock, cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    headers = {"RateLimit": "limit=9, remaining=0, reset=3000", "Cache-Control": "max-age=9999"}
    server = serve([Reply(200, headers)])
    client = (
        requests.Session() if "for" in cache else requests_cache.CachedSession(backend="memory")
    )
    if cache == "hishel":
        client = hishel.httpx.CacheClient()
    elif "for" in cache:
        client.mount("http://", hishel.requests.CacheAdapter())
    with client:
        client.get(server.url)
        get = rate_limited(learn=True, mode="block", clock=clock)(client.get)
        assert [get(server.url).text for _ in range(2)] == ["fine"] * 2
    assert (len(server.requests), clock.now()) == (1, 0)


class Pipe(io.RawIOBase):
    def __init__(self):
        self.read = io.BytesIO(b"data").read


def with_httpx(url, file):
    with for_httpx.attach(httpx.Client()) as client:
        return client.post(url, files={"upload": file}).status_code


def with_httpx_content(url, file):
    with for_httpx.attach(httpx.Client()) as client:
        return client.post(url, content=file).status_code


def with_aiohttp(url, file, as_form=False):
    async def main():
        form = aiohttp.FormData({"upload": file}) if as_form else file
        async with aiohttp.ClientSession(middlewares=[middleware()]) as session:
            response = await session.post(url, data=form)
            await response.read()
            return response.status

    return asyncio.run(main())


def with_aiohttp_form(url, file):
    return with_aiohttp(url, file, as_form=True)


def with_the_decorator(url, file):
    limited = rate_limited(learn=True, mode="block", retries=2)(requests.post)
    return limited(url, files={"upload": ("name", file)}).status_code


@pytest.mark.parametrize(
    "upload", [with_httpx, with_httpx_content, with_aiohttp, with_aiohttp_form, with_the_decorator]
)
@pytest.mark.parametrize("can_rewind", [True, False])
def test_an_upload_is_repeated_whole_or_not_at_all(serve, upload, can_rewind):
    server = serve([BUSY])
    assert upload(server.url, io.BytesIO(b"data") if can_rewind else Pipe()) == (
        200 if can_rewind else 429
    )
    sent = [each.body.replace(b"form-data", b"").count(b"data") for each in server.requests]
    assert sent == [1] * (1 + can_rewind)


def test_the_raw_body_of_a_possible_refusal_is_still_there(serve):
    async def from_aiohttp(url):
        async with aiohttp.ClientSession(middlewares=[middleware()]) as session:
            return await (await session.get(url)).content.read()

    server = serve(lambda request: Reply(403, (), [b"for", b"bidden"]))
    with for_requests.attach(requests.Session()) as session:
        assert session.get(server.url, stream=True).raw.read() == b"forbidden"
    assert asyncio.run(from_aiohttp(server.url)) == b"forbidden"


def test_a_repeated_refusals_cookies_are_sent_and_kept(serve):
    async def from_aiohttp(url):
        jar = aiohttp.CookieJar(unsafe=True)
        async with aiohttp.ClientSession(middlewares=[middleware()], cookie_jar=jar) as session:
            await (await session.get(url)).read()
            return {each.key: each.value for each in jar}

    def from_sync(client, url):
        with client:
            client.get(url)
            return dict(client.cookies)

    for cookies_after in (
        lambda url: from_sync(for_httpx.attach(httpx.Client()), url),
        lambda url: from_sync(for_requests.attach(requests.Session()), url),
        lambda url: asyncio.run(from_aiohttp(url)),
    ):
        headers = [("Retry-After", "0.01"), ("Set-Cookie", "a=1"), ("Set-Cookie", "b=1")]
        server = serve([Reply(429, headers), Reply(200, {"Set-Cookie": "b=2"})])
        assert cookies_after(server.url) == {"a": "1", "b": "2"}
        assert server.requests[1].headers["Cookie"] == "a=1; b=1"


def test_a_refusal_that_is_repeated_gives_its_connection_back(serve):
    server = serve([Reply(429, {"retry-after-ms": 1}, b"x" * 300_000)])
    one = httpx.Limits(max_connections=1)
    with for_httpx.attach(httpx.Client(limits=one, timeout=2)) as client:
        assert client.get(server.url).status_code == 200
