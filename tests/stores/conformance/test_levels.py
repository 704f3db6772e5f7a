"""Nested limits, rules by key, and calendars."""

from contextlib import suppress
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from support import Boom, play, remaining
from throttle import Rule


def test_a_call_pays_every_level_or_none(make, name):
    top = make("5/min; 100 tokens/min", name=f"{name}-top")
    team = make(4, 60, name=f"{name}-team", within=top)
    user = make(2, 60, within=(team, lambda key: key[0]))
    cost = {"tokens": 10}
    names = [
        getattr(user.request(key, cost=cost), "name", "yes")
        for key in ["a1", "a1", "a1", "a2", "a2", "a3", "b1", "b2"]
    ]
    assert names == ["yes", "yes", name, "yes", "yes", f"{name}-team", "yes", f"{name}-top"]
    assert (remaining(user, "a3"), remaining(user, "b2")) == ([2], [2])
    assert (remaining(team, "b"), remaining(top)) == ([3], [0, 50])
    assert (user.remaining_requests("b2"), user.retry_after("b2", cost=cost)) == (0, 60)


def test_holds_refunds_and_slots_apply_at_each_level(make, name, clock):
    parent = make(10, 10, max_in_flight=1, name=f"{name}-parent")
    child = make(20, 10, max_in_flight=2, within=parent)
    with child.permit("a", cost=8, hold=5) as permit:
        assert (parent.status().in_flight, child.status("a").in_flight) == (1, 1)
        clock.advance(2)
        permit.settle(3)
    assert (remaining(parent), remaining(child, "a"), parent.status().in_flight) == ([7], [17], 0)
    assert parent.status().rules[0].reset_after == 10


def test_rules_of_gives_each_key_its_rules_and_usage_outlives_a_change(make):
    plans, asked = {"a": "2/min", "b": [Rule(3, 60), "9/h"]}, []
    limiter = make(rules_of=lambda key: asked.append(key) or plans[key])
    assert [bool(limiter.request(key)) for key in "aaabbbb"] == [1, 1, 0, 1, 1, 1, 0]
    assert asked == [*"aaabbbb"]
    plans["a"] = "5 per minute"
    assert remaining(limiter, "a") == [3]


MIDNIGHT = datetime(2026, 3, 8, tzinfo=ZoneInfo("America/Los_Angeles")).timestamp()  # of 23 hours


def test_a_calendar_window_resets_at_the_zones_midnight(make, clock):
    limiter = make(Rule(2, "day", zone="America/Los_Angeles"))
    timeline = [(MIDNIGHT - 3600, "k", [0, 0, 3600]), (MIDNIGHT, "k", [0, 0, 23 * 3600])]
    play(limiter, clock, timeline)


@pytest.mark.parametrize("has_failed", [False, True])
def test_a_held_call_that_spans_a_boundary_counts_on_both_sides(make, clock, has_failed):
    limiter = make(Rule(2, "day", zone="America/Los_Angeles"))
    clock.advance(MIDNIGHT - 1)
    with suppress(Boom), limiter.permit(hold=5):
        assert remaining(limiter) == [1]
        clock.advance(2)
        if has_failed:
            raise Boom
    clock.advance(100)
    assert remaining(limiter) == [1]
    assert limiter.retry_after(cost=2) == 23 * 3600 - 101
