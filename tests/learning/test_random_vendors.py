"""A few seeded trials. `make bench` runs hundreds."""

import pytest

from simulation import Aligned, FromFirstCall, Leaky, Rolling
from trials import Trial, judge, play, summary

STEADY = {"demand": "crowd", "trouble": None}
seeds = pytest.mark.parametrize("seed", range(4))


@pytest.mark.slow
@pytest.mark.timeout(900)  # Its forty trials take minutes on a busy machine.
def test_on_mixed_demand_it_is_nearly_as_fast_as_can_be_and_seldom_refused():
    result = summary([judge(Trial.draw(seed))[0] for seed in range(40)])
    assert result.speed >= 0.88
    assert result.tenth >= 0.6
    # These guard against getting worse. `make bench` has the targets, which need more cases.
    assert result.refused <= 0.03
    assert result.harmed <= 1 / 40


@seeds
def test_a_quota_that_is_shown_is_found_and_nothing_else(seed):
    trial = Trial.draw(seed, kind="headers", **STEADY)
    learned = play(trial).learned
    assert [each.limit for each in learned.quotas] == [trial.scenario.limits[0][1]]
    assert (learned.rate, learned.max_in_flight) == (None, None)


@pytest.mark.slow
@seeds
@pytest.mark.parametrize("counter", [Aligned, FromFirstCall, Rolling, Leaky])
def test_a_hidden_rate_is_found(counter, seed):
    trial = Trial.draw(seed, kind="no headers", counter=counter, **STEADY)
    _, size, window = trial.scenario.limits[0]
    learned = play(trial).learned
    if size / window > 40 / (trial.scenario.work + 0.05):  # The callers never reach it.
        assert learned.summary == "no limit seen"
    else:
        assert learned.max_in_flight is None
        assert 0.75 <= learned.rate / (size / window) <= 1.3  # It may be in the midst of a probe.


@seeds
def test_a_cap_on_requests_at_once_is_found_and_no_rate(seed):
    trial = Trial.draw(seed, kind="slots", **STEADY)
    learned = play(trial).learned
    assert (learned.max_in_flight, learned.rate) == (pytest.approx(trial.slots, abs=1), None)


@seeds
@pytest.mark.parametrize("trouble", [None, "flaky", "outage"])
def test_where_there_is_no_limit_none_is_found(trouble, seed):
    trial = Trial.draw(seed, kind="no limit", demand="crowd", trouble=trouble)
    assert play(trial).learned.summary == "no limit seen"
