import gc
import logging
import os
import uuid
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

import throttle
from servers import PostgresServer, RedisServer
from throttle import RateLimiter
from throttle.testing import FixedClock

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=3000)
settings.load_profile("seeded")

# A batcher goes on trying a server that its test has killed, and redis-py logs each try.
logging.getLogger("redis").setLevel(logging.CRITICAL)
os.environ["no_proxy"] = os.environ["NO_PROXY"] = "127.0.0.1"


def pytest_collection_finish():
    # With every SDK imported, a full collection would stop all threads for most of a second.
    gc.collect()
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.items():
        terminalreporter.write_line(f"{count} tests: {reason}", yellow=True)


@pytest.fixture
def clock():
    return FixedClock()


@pytest.fixture
def name():
    return f"test-{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    """A server that tests share, and so must leave running."""
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def own_redis(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server():
    """A server that tests share, and so must leave running."""
    with PostgresServer() as server:
        yield server


@pytest.fixture
def own_postgres(postgres_server):
    """A server that the test may stop. Making a new one for each would take too long."""
    yield postgres_server
    if postgres_server.process.poll() is not None:
        postgres_server.start()


@pytest.fixture(params=["redis", "postgres"])
def own_server(request):
    return request.getfixturevalue(f"own_{request.param}")


def url_of(kind, request):
    if kind in ("redis", "postgres"):
        return request.getfixturevalue(f"{kind}_server").url
    if kind == "sqlite":
        return f"sqlite:///{request.getfixturevalue('tmp_path')}/limits.db"
    return "memory://"


@pytest.fixture(params=["memory", "sqlite", "redis", "postgres"])
def store(request):
    return url_of(request.param, request)


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def shared_store(request):
    return url_of(request.param, request)


@pytest.fixture
def make(store, name, clock):
    """Build a limiter on each store, with the test's clock."""
    defaults = {"name": name, "store": store, "clock": clock}
    return lambda *rule, **options: RateLimiter(*rule, **defaults | options)


@pytest.fixture
def events():
    heard = []
    unsubscribe = throttle.registry.subscribe(heard.append)
    yield heard
    unsubscribe()
