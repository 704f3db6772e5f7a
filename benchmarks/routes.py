"""What it costs to find a request's route."""

import json
import tracemalloc
from functools import partial

import httpx

from throttle import Feedback, Quota, RateLimiter
from throttle.clients.httpx import attach
from timing import race, repeating, show, target

PATHS = 20_000


def client_with(**options):
    transport = httpx.MockTransport(lambda request: httpx.Response(200))
    return attach(httpx.Client(transport=transport, base_url="http://host.test"), **options)


def posting(body, **options):
    client, headers = client_with(**options), {"content-type": "application/json"}
    send = partial(client.post, content=json.dumps(body).encode(), headers=headers)
    for _ in range(50):
        send("/v1/chat")
    return lambda: repeating(send, ["/v1/chat"] * 100)


def table_size():
    limiter, said = (
        RateLimiter(learn=lambda said: said),
        Feedback(quotas=[Quota(PATHS, 60, name="core")]),
    )
    tracemalloc.start()
    for number in range(PATHS):
        with limiter.permit(route=f"http://host.test/page{number}/all", mode="raise") as permit:
            permit.observe(said)
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return most


def routes():
    print()
    target("the MB of a key that has seen 20,000 paths", table_size() / 1e6, at_most=5)
    bodies = {"small": {"model": "one"}, "5 MB": {"messages": ["word"] * 600_000, "model": "one"}}
    for size, body in bodies.items():
        contenders = {
            "a route given": posting(body, route="fixed"),
            "its route found": posting(body),
        }
        times = race(contenders, rounds=15)
        show(f"a request with a {size} JSON body, through a mock transport", times, "a route given")
        ratio = times["its route found"] / times["a route given"]
        target(
            f"a {size} request whose route is found, over one that is given it,",
            ratio,
            at_most=1.25,
        )
