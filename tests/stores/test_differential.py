"""Random sequences of every operation get the same answers from the three stores."""

import contextvars
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import ALGORITHMS, Boom
from throttle import RateLimiter, RateLimitExceeded, Rule
from throttle.stores import SQLiteStore
from throttle.testing import FixedClock

TEN_YEARS = 3650 * 86_400


def scripts(counts, windows, costs, spans):
    @st.composite
    def rules(draw):
        """Two tiers that mostly share their usage, with different sizes."""
        shape = st.tuples(st.sampled_from(ALGORITHMS), windows, st.booleans())
        tiers = {"small": [], "large": []}
        for unit in ["requests", "tokens"][: draw(st.integers(1, 2))]:
            algorithm, window, bursts = draw(shape)
            burst_algorithm, burst_window, _ = draw(shape)
            for tier in tiers.values():
                burst = Rule(draw(counts), burst_window, algorithm=burst_algorithm)
                capacity = draw(st.none() | counts) if algorithm == "token_bucket" else None
                options = {"capacity": capacity, "burst": burst if bursts else None, "unit": unit}
                tier.append(Rule(draw(counts), window, algorithm=algorithm, **options))
        return tiers

    call = st.tuples(st.sampled_from(["small", "large"]), costs, costs)
    running = st.integers(0, 5)
    step = st.one_of(
        st.tuples(st.just("advance"), spans),
        st.tuples(st.just("wait"), call, st.sampled_from([0, -1e-6])),
        st.tuples(st.just("request"), call),
        st.tuples(st.just("stream"), st.integers(1, 40), spans),
        st.tuples(st.just("start"), call, st.just(0) | spans),
        st.tuples(st.just("start"), call, st.just(0) | spans),
        st.tuples(st.just("settle"), running, costs, costs),
        st.tuples(st.just("end"), running, st.booleans()),
        st.tuples(st.sampled_from(["pause", "reset", "reset_all", "swap"]), spans),
    )
    return st.tuples(
        rules(), st.none() | st.integers(1, 4), st.lists(step, min_size=8, max_size=30)
    )


class Player:
    def __init__(self, store, tiers, max_in_flight):
        self.clock, self.tiers, self.permits = FixedClock(1_798_000_000), tiers, []
        self.limiter = RateLimiter(
            tiers=tiers,
            max_in_flight=max_in_flight,
            name=uuid.uuid4().hex,
            store=store,
            clock=self.clock,
        )

    def cost(self, requests, tokens):
        both = len(self.tiers["small"]) > 1
        return {"requests": requests, "tokens": tokens} if both else requests

    def options(self, call):
        return {"tier": call[0], "cost": self.cost(*call[1:])}

    def advance(self, seconds):
        if self.clock.now() + seconds < 1_798_000_000 + TEN_YEARS - 1:  # within the lease
            self.clock.advance(seconds)

    def wait(self, call, early):
        self.advance(max(0, self.limiter.retry_after(**self.options(call)) + early))
        return self.request(call)

    def request(self, call):
        return self.limiter.request(**self.options(call))

    def stream(self, count, span):
        return [(self.request(("large", 1, 1)), self.advance(span / 50)) for _ in range(count)]

    def start(self, call, hold):
        permit = self.limiter.permit(**self.options(call), mode="raise", hold=hold)
        self.permits.append(contextvars.Context().run(permit.__enter__))  # so that it is not nested

    def settle(self, index, requests, tokens):
        if self.permits:
            self.permits[index % len(self.permits)].settle(self.cost(requests, tokens))

    def end(self, index, failed):
        if self.permits:
            self.permits[index % len(self.permits)].__exit__(Boom if failed else None, None, None)

    def pause(self, seconds):
        self.limiter.pause(None, seconds)

    def reset(self, _):
        self.limiter.reset(None)

    def reset_all(self, _):
        self.limiter.reset_all()

    def swap(self, _):
        self.tiers = {"small": self.tiers["large"], "large": self.tiers["small"]}
        self.limiter.set_rules(tiers=self.tiers)

    def play(self, action, *args):
        try:
            answer = getattr(self, action)(*args)
        except RateLimitExceeded as refused:
            answer = (refused.retry_after, refused.rule)
        except ValueError as error:
            answer = str(error)
        return answer, [self.limiter.status(tier=tier) for tier in self.tiers]


@pytest.fixture(scope="module", params=["sqlite", "redis", "postgres"])
def shared(request, tmp_path_factory):
    if request.param == "sqlite":
        return SQLiteStore(tmp_path_factory.mktemp("differential") / "limits.db", lease=TEN_YEARS)
    return request.getfixturevalue(f"{request.param}_server").store(lease=TEN_YEARS)


def compare(shared, script):
    tiers, max_in_flight, steps = script
    memory, other = Player(None, tiers, max_in_flight), Player(shared, tiers, max_in_flight)
    for step in steps:
        assert other.play(*step) == memory.play(*step), step


small_spans = st.sampled_from([0.000001, 0.1, 1 / 3, 0.5, 1, 2, 3, 10])


@given(scripts(st.integers(3, 12), small_spans, st.integers(0, 5), small_spans))
def test_small_limits(shared, script):
    compare(shared, script)


@given(scripts(st.integers(40, 300), st.sampled_from([5, 20]), st.integers(0, 40), small_spans))
def test_long_logs(shared, script):
    compare(shared, script)


huge_counts = st.sampled_from([1, 7, 10**9 + 7, 10**12 - 11, 10**12]) | st.integers(1, 10**12)
huge_spans = small_spans | st.sampled_from([86_400.000001, 365 * 86_400, TEN_YEARS - 0.000001])


@given(scripts(huge_counts, huge_spans, st.integers(0, 1) | huge_counts, huge_spans))
def test_the_largest_limits(shared, script):
    compare(shared, script)


@given(
    scripts(st.integers(20, 200), st.sampled_from([5, 20]), st.integers(0, 9), small_spans),
    st.randoms(use_true_random=False),
)
def test_shared_stores_agree_when_the_clock_steps_back(
    redis_server, tmp_path_factory, script, dice
):
    """Memory is left out: it takes the step out of its clock, where these move the stamps."""
    tiers, max_in_flight, steps = script
    urls = [redis_server.url, f"sqlite:///{tmp_path_factory.getbasetemp()}/back.db"]
    first, second = (Player(url, tiers, max_in_flight) for url in urls)
    for step in [("stream", 40, 1), *steps]:
        for each in (step, ("advance", -dice.choice([0, 0, 0.1, 0.5, 30]))):
            assert first.play(*each) == second.play(*each), each


def test_a_running_total_may_pass_what_a_double_holds(shared, clock, name):
    limiter = RateLimiter(10**12, 2, name=name, store=shared, clock=clock)
    cost = 10**12 // 2 - 1
    for _ in range(2**53 // cost + 5):
        assert limiter.request(cost=cost)
        clock.advance(1)
    assert limiter.remaining_requests() == 10**12 - cost
