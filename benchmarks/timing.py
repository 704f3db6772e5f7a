"""Timing contenders side by side, and printing how they compare."""

import gc
import time
from operator import truediv
from statistics import median

misses = []


def race(contenders, rounds):
    """Return each contender's seconds per call, from interleaved rounds.

    The first has its median time. The others have that times their median ratio to it within a
    round, which holds still when the machine's speed does not.

    A contender is a function that sets up a round, and returns (run, the calls that run makes).
    """
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, set_up in contenders.items():
            run, calls = set_up()
            gc.collect(1)
            began = time.perf_counter()
            run()
            samples[name].append((time.perf_counter() - began) / calls)
            if "limits" in name:
                time.sleep(0.05)  # for its expiry thread, which would slow the next contender
    first = next(iter(samples.values()))
    return {
        name: median(first) * median(map(truediv, times, first)) for name, times in samples.items()
    }


def repeating(function, arguments):
    """Return a round that calls `function` with each of `arguments`."""

    def run():
        for argument in arguments:
            function(argument)

    return run, len(arguments)


def show(title, times, reference):
    print(f"\n{title}")
    for name, seconds in times.items():
        print(f"  {name:<44}{seconds * 1e6:>9.2f} us{seconds / times[reference]:>8.2f}x")


def target(what, figure, *, at_least=None, at_most=None):
    met = figure >= at_least if at_most is None else figure <= at_most
    bound = f"at least {at_least}" if at_most is None else f"at most {at_most}"
    print(f"  {'met' if met else 'MISSED'}: {what} is {figure:.3g} ({bound})")
    if not met:
        misses.append(what)
