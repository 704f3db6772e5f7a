"""What it costs to find a request's route."""

import json
import tracemalloc
from functools import partial

import httpx

from throttle import Feedback, Quota
from throttle._learning.routes import Routes
from throttle._model.route import route_to
from throttle.clients.httpx import attach
from timing import race, repeating, show, target

PATHS = 1_000_000
TRACED = 50_000  # the last of them, which replace all that the table had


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
    table, said = Routes(), Feedback(quotas=[Quota(1, 60, name="core")])
    for number in range(PATHS):
        if number == PATHS - TRACED:
            tracemalloc.start()
        word = "".join(chr(ord("g") + int(digit)) for digit in str(number))  # so that it is no id
        table.learn("key", route_to(f"http://host.test/{word}/all", "GET", ""), said.quotas, said)
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return most


def routes():
    print()
    target("the MB of a table that has seen a million paths", table_size() / 1e6, at_most=5)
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
