"""Random callers on a fake clock, against a model of the queue that is too simple to be wrong."""

import asyncio
import math
import random
from typing import NamedTuple

import pytest

from simulation import SkippingLoop
from throttle import RateLimiter

LIMIT, WINDOW = 6, 10


class Caller(NamedTuple):
    arrives: float
    key: str
    priority: int
    cost: int
    runs_for: float
    cancelled_at: float


def draw(seed):
    dice = random.Random(seed)
    arrivals = sorted(dice.uniform(0, 60) for _ in range(40))
    return [
        Caller(
            *(at, dice.choice("ab"), dice.choice([0, 0, 0, 1, 2]), dice.randint(1, 4)),
            runs_for=dice.uniform(0, 8),
            cancelled_at=at + dice.uniform(1, 30) if dice.random() < 0.25 else math.inf,
        )
        for at in arrivals
    ]


def by_model(callers, slots):
    """Only the best caller of each key may start, as soon as its cost and a slot fit."""
    started, now = {}, 0
    while now < math.inf:
        for key in "ab":
            own = [each for each in callers if each.key == key]
            waiting = [each for each in own if each.arrives <= now < each.cancelled_at]
            for each in sorted({*waiting} - {*started}, key=lambda c: (-c.priority, c.arrives)):
                before = [(other, started[other]) for other in own if other in started]
                used = sum(other.cost for other, at in before if now < at + WINDOW)
                running = sum(now < min(at + o.runs_for, o.cancelled_at) for o, at in before)
                if used + each.cost > LIMIT or running >= (slots or math.inf):
                    break
                started[each] = now
        moments = [at for each in callers for at in (each.arrives, each.cancelled_at)]
        moments += [at + more for each, at in started.items() for more in (WINDOW, each.runs_for)]
        now = min((at for at in moments if at > now), default=math.inf)
    return started


async def by_limiter(callers, slots):
    loop, started = asyncio.get_running_loop(), {}
    limiter, began = RateLimiter(LIMIT, WINDOW, max_in_flight=slots, clock=loop.time), loop.time()

    async def call(caller):
        await asyncio.sleep(caller.arrives)
        async with limiter.permit(caller.key, cost=caller.cost, priority=caller.priority):
            started[caller] = loop.time() - began
            await asyncio.sleep(caller.runs_for)

    tasks = [asyncio.create_task(call(each)) for each in callers]
    for task, caller in zip(tasks, callers, strict=True):
        if caller.cancelled_at < math.inf:
            loop.call_later(caller.cancelled_at, task.cancel)
    await asyncio.wait(tasks)
    assert [(limiter.status(key).waiting, limiter.status(key).in_flight) for key in "ab"] == [
        (0, 0),
        (0, 0),
    ]
    return started


@pytest.mark.parametrize("slots", [None, 2])
@pytest.mark.parametrize("seed", range(15))
def test_each_caller_starts_when_the_model_says(seed, slots):
    callers = draw(seed)
    with asyncio.Runner(loop_factory=SkippingLoop) as runner:
        started = runner.run(by_limiter(callers, slots))
    assert started == pytest.approx(by_model(callers, slots), abs=0.001)
