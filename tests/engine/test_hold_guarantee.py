"""Simulated clients, a network with delays, and a strict server, all on one fake clock."""

import heapq
import itertools
import random
from asyncio import CancelledError
from fractions import Fraction

import pytest

from support import Boom
from throttle import RateLimiter, Rule
from throttle.testing import FixedClock

MS = 1000


class StrictServer:
    """Counts a request when it arrives. Times are microseconds."""

    def __init__(self, rule):
        self.rule, self.window = rule, rule.window * 1_000_000
        self.log, self.tokens, self.latest = [], Fraction(rule.max_requests), 0
        self.refused = 0

    def arrive(self, now, cost):
        size = self.rule.max_requests
        self.tokens = min(size, self.tokens + Fraction((now - self.latest) * size, self.window))
        self.latest = now
        in_window = sum(spent for at, spent in self.log if at > now - self.window)
        room = self.tokens if self.rule.algorithm == "token_bucket" else size - in_window
        if cost > room:
            self.refused += 1
        else:
            self.tokens -= cost
            self.log.append((now, cost))


def simulate(rule, seed, *, hold, estimate=1, uses=lambda dice: 1, settles=False, mishaps=0.2):
    """Run 30 eager callers for ten windows, and return the server."""
    dice, clock, server = random.Random(seed), FixedClock(), StrictServer(rule)
    limiter = RateLimiter(rules=rule, clock=clock)
    agenda, order, now = [], itertools.count(), 0

    def after(delay, action, *args):
        heapq.heappush(agenda, (now + delay, next(order), action, args))

    def call():
        if wait := limiter.retry_after(cost=estimate):
            after(min(round(wait * 1e6), rule.window * 100 * MS), call)
            return
        permit = limiter.permit(cost=estimate, hold=hold, mode="raise").__enter__()
        delay = dice.choice([0, 400 * MS, dice.randint(0, 30 * MS), dice.randint(0, 400 * MS)])
        if now < 100 * MS:  # Connections are cold.
            delay = max(delay, 150 * MS)
        used = uses(dice)
        after(delay, lambda: server.arrive(now, used))
        if dice.random() < mishaps:  # perhaps while the request is still on its way
            after(dice.randint(0, delay), end, permit, dice.choice([Boom, CancelledError]), None)
        else:
            after(delay + dice.randint(0, 300 * MS), end, permit, None, used)

    def end(permit, error, used):
        if settles and not error:
            permit.settle(used)
        permit.__exit__(error, None, None)
        after(0, call)

    for _ in range(30):
        after(0, call)
    while now < 10 * server.window:
        moment, _, action, args = heapq.heappop(agenda)
        clock.advance((moment - now) / 1e6)
        now = moment
        action(*args)
    return server


both_algorithms = pytest.mark.parametrize("algorithm", ["sliding_window", "token_bucket"])


@both_algorithms
@pytest.mark.parametrize("seed", range(5))
def test_a_strict_server_refuses_nothing_with_a_hold_and_something_without(algorithm, seed):
    rule = Rule(20, 1, algorithm=algorithm)
    held = simulate(rule, seed, hold=0.4)
    assert (held.refused, len(held.log) > 140) == (0, True)
    assert simulate(rule, seed, hold=0).refused > 0


@both_algorithms
@pytest.mark.parametrize("seed", range(5))
def test_refunds_keep_the_guarantee(algorithm, seed):
    options = {"estimate": 400, "uses": lambda dice: dice.randint(0, 400), "settles": True}
    assert simulate(Rule(4000, 1, algorithm=algorithm), seed, hold=0.4, **options).refused == 0


@both_algorithms
def test_settling_at_least_doubles_a_token_bound_batch(algorithm):
    rule = Rule(12_000, 60, algorithm=algorithm)
    options = {"hold": 0.4, "estimate": 400, "uses": lambda dice: 150, "mishaps": 0}
    estimated, settled = (simulate(rule, 0, settles=each, **options) for each in (False, True))
    assert len(settled.log) >= 2 * len(estimated.log)
    assert settled.refused == 0
