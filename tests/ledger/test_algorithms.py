"""Each algorithm against its definition, worked out by brute force. Times are microseconds."""

from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import ALGORITHMS
from throttle import RateLimiter, Rule
from throttle.testing import FixedClock


def fits(rule, window, calls):
    """Say whether the last of `calls`, which are (time, cost), keeps within the rule."""
    now = calls[-1][0]
    if rule.algorithm == "sliding_window":
        return sum(cost for at, cost in calls if at > now - window) <= rule.max_requests
    if rule.algorithm == "token_bucket":
        return all(
            sum(cost for _, cost in calls[first:])
            <= (rule.capacity or rule.max_requests)
            + Fraction(rule.max_requests * (now - calls[first][0]), window)
            for first in range(len(calls))
        )
    opened, spent = calls[0][0], 0
    for at, cost in calls:
        opened, spent = (at, cost) if at >= opened + window else (opened, spent + cost)
    return spent <= rule.max_requests


@st.composite
def cases(draw, algorithm):
    count = draw(st.integers(1, 30))
    window = draw(st.integers(1, 60) | st.sampled_from([250_000, 1_900_000, 86_400_000_001]))
    capacity = draw(st.none() | st.integers(1, 30)) if algorithm == "token_bucket" else None
    gaps = st.just(0) | st.integers(0, window // 4 + 1) | st.integers(0, 2 * window)
    costs = st.just(1) | st.integers(1, capacity or count)
    calls = draw(st.lists(st.tuples(gaps, costs, st.booleans()), min_size=5, max_size=50))
    return Rule(count, window / 1e6, algorithm=algorithm, capacity=capacity), window, calls


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@given(st.data())
def test_decisions_and_waits_are_exact(algorithm, data):
    rule, window, calls = data.draw(cases(algorithm))
    clock, now, admitted = FixedClock(), 0, []
    limiter = RateLimiter(rules=rule, clock=clock)
    for gap, cost, retries in calls:
        now += gap
        clock.advance(gap / 1e6)
        decision = limiter.request(cost=cost)
        assert bool(decision) == fits(rule, window, [*admitted, (now, cost)])
        if not decision:
            wait = round(decision.retry_after * 1e6)
            assert limiter.retry_after(cost=cost) == decision.retry_after
            assert fits(rule, window, [*admitted, (now + wait, cost)])
            assert not fits(rule, window, [*admitted, (now + wait - 1, cost)])
            if not retries:
                continue
            now += wait
            clock.advance((wait - 1) / 1e6)
            assert not limiter.request(cost=cost)
            clock.advance(1e-6)
            assert limiter.request(cost=cost)
        admitted.append((now, cost))


@pytest.mark.parametrize("algorithm", ["sliding_window", "token_bucket"])
@given(st.data())
def test_refunds_never_let_the_real_costs_over_the_limit(algorithm, data):
    rule, window, calls = data.draw(cases(algorithm))
    clock, now, real_costs, running = FixedClock(), 0, [], []
    limiter = RateLimiter(rules=rule, clock=clock)
    for gap, cost, settles in calls:
        now += gap
        clock.advance(gap / 1e6)
        if settles and running:
            permit, real_cost = running.pop(data.draw(st.integers(0, len(running) - 1)))
            permit.settle(real_cost)
        if limiter.retry_after(cost=cost) == 0:
            real_cost = data.draw(st.integers(0, cost))
            running.append((limiter.permit(cost=cost, mode="raise").__enter__(), real_cost))
            assert fits(rule, window, [*real_costs, (now, cost)])
            real_costs.append((now, real_cost))
    assert real_costs
