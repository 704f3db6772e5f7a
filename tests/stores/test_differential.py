"""Random sequences of every operation get the same answers from every store."""

import contextvars
import dataclasses
import random
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from simulation import SCENARIOS, Leaky, Scenario, Weighted, ietf, learning, simulate
from support import ALGORITHMS, Boom
from throttle import Feedback, Quota, RateLimiter, RateLimitExceeded, Rule
from throttle.http import feedback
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
    another_rule = st.builds(Rule, counts, windows, algorithm=st.sampled_from(ALGORITHMS))
    step = st.one_of(
        st.tuples(st.just("advance"), spans),
        st.tuples(st.just("wait"), call, st.sampled_from([0, -1e-6])),
        st.tuples(st.just("request"), call),
        st.tuples(st.just("stream"), st.integers(1, 40), spans),
        st.tuples(st.just("start"), call, st.just(0) | spans),
        st.tuples(st.just("start"), call, st.just(0) | spans),
        st.tuples(st.just("settle"), running, costs, costs),
        st.tuples(st.just("end"), running, st.booleans()),
        st.tuples(st.just("override"), st.none() | another_rule, st.booleans(), st.booleans()),
        st.tuples(st.just("change"), st.sampled_from(["small", "large"]), another_rule),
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
        decision = self.limiter.request(**self.options(call))
        return decision, decision.headers(), decision.reset_after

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

    def override(self, rule, replace, is_for_one_key):
        key = None if is_for_one_key else ...
        if rule:
            self.limiter.override(rule, key=key, replace=replace)
        else:
            self.limiter.clear_override(key=key)

    def change(self, tier, rule):
        self.tiers = self.tiers | {tier: [rule, *self.tiers[tier][1:]]}
        self.limiter.set_rules(tiers=self.tiers)

    def play(self, action, *args):
        try:
            answer = getattr(self, action)(*args)
        except RateLimitExceeded as refused:
            answer = (refused.retry_after, refused.rule, refused.headers())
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


class Tenants:
    """Tenants with plans of their own, within a calendar, within a vendor that is learned."""

    def __init__(self, store):
        self.clock, self.permits, self.plans = FixedClock(1_798_000_000), [], dict.fromkeys("ab", 9)
        name, where = uuid.uuid4().hex, {"store": store, "clock": self.clock}
        self.vendor = RateLimiter(learn=lambda reply: reply, name=f"{name}-vendor", **where)
        rule = Rule(25, "minute", zone="Asia/Kathmandu")
        self.all = RateLimiter(
            rule, max_in_flight=4, within=self.vendor, name=f"{name}-all", **where
        )
        self.each = RateLimiter(
            rules_of=lambda key: f"{self.plans[key]}/10s", within=self.all, name=name, **where
        )

    def start(self, dice):
        options = {"cost": dice.randint(0, 3), "priority": dice.randint(-1, 1), "mode": "raise"}
        permit = self.each.permit(dice.choice("ab"), hold=dice.choice([0, 5]), **options)
        self.permits.append(contextvars.Context().run(permit.__enter__))

    def end(self, dice):
        def quota(unit):
            shape = {"limit": dice.choice([None, 40]), "refills": dice.random() < 0.3}
            return Quota(dice.randint(0, 40), dice.choice([None, 0.5, 7]), unit=unit, **shape)

        if self.permits:
            permit = self.permits.pop(dice.randrange(len(self.permits)))
            quotas = [quota(unit) for unit in ("requests", "tokens") if dice.random() < 0.5]
            if dice.random() < 0.9:
                permit.observe(Feedback(dice.random() < 0.15, dice.choice([None, 2]), quotas))
            permit.__exit__(dice.choice([None, None, Boom]), None, None)

    def advance(self, dice):
        self.clock.advance(dice.choice([0.01, 0.3, 1, 4, 35]))

    def meddle(self, dice):
        self.plans[dice.choice("ab")] = dice.randint(3, 20)
        dice.choice([self.each, self.all, self.vendor]).pause(None, 3)
        dice.choice([self.each, self.all, self.vendor]).resume(None)

    def play(self, dice):
        answer = None
        try:
            dice.choice([self.start, self.end, self.advance] * 6 + [self.meddle])(dice)
        except RateLimitExceeded as refused:
            answer = (refused.retry_after, refused.rule, refused.headers())
        return answer, self.each.status("a"), self.all.status(), self.vendor.status()


@pytest.mark.parametrize("seed", range(4))
def test_nesting_calendars_plans_and_learning(shared, seed):
    players = [(Tenants(store), random.Random(seed)) for store in (None, shared)]
    for step in range(200):
        in_memory, other = (player.play(dice) for player, dice in players)
        assert other == in_memory, step


REPLAYED = (
    *("aligned, one second", "aligned, a rival", "from the first call, two seconds", "weighted"),
    *("rolling, two seconds", "rolling, five seconds", "leaky, small", "tokens, not declared"),
    *("hidden under headers", "bare leaky, no burst", "bare leaky, raised", "bare rolling"),
    *("aligned, lowered", "leaky, a rival", "Retry-After, weighted", "Retry-After, aligned"),
)
FLAKY = Scenario("flaky", ((Leaky, 100, 1),), strays=0.04)
SHORT = Scenario("weighted, three seconds", ((Weighted, 30, 3),), ietf)


@pytest.mark.parametrize(
    "scenario",
    [FLAKY, SHORT, *(each for each in SCENARIOS if each.name in REPLAYED)],
    ids=str,
)
def test_redis_learns_what_memory_does_from_a_vendor(redis_server, name, scenario):
    """A simulated run is recorded, and then played to both."""
    script = []

    def recording(scenario, clock):
        limited = learning(scenario, clock)

        def decorate(call):
            async def recorded(tokens):
                script.append((clock(), call_id := object(), tokens))
                reply = await call(tokens)
                script.append((clock(), call_id, feedback(reply)))
                return reply

            return limited(recorded)

        return decorate

    simulate(dataclasses.replace(scenario, seconds=80), recording)
    clock, permits = FixedClock(), {}
    stores = (None, redis_server.url)
    limiters = [
        RateLimiter(learn=lambda each: each, name=name, store=each, clock=clock) for each in stores
    ]
    for at, call_id, news in script[:1200]:
        clock.advance(max(0, at - clock.now()))
        if isinstance(news, Feedback):
            for permit in permits.pop(call_id):
                permit.observe(news)
                permit.__exit__(None, None, None)
        else:
            cost = {"tokens": news} if scenario.declares_tokens else 1
            in_memory, on_redis = (each.retry_after(cost=cost) for each in limiters)
            assert on_redis == in_memory
            permits[call_id] = [each.permit(cost=cost).__enter__() for each in limiters]
    assert limiters[1].status() == limiters[0].status() != RateLimiter(learn=True).status()


pytestmark = pytest.mark.slow
