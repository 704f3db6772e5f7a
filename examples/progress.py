"""A batch with a progress bar that knows when it will be done.

A bar's own guess goes by the speed so far. That is far too hopeful while the first window's quota
lasts, and `eta` goes by the limit.
"""

import time

from tqdm import tqdm

from throttle import limiter_of, rate_limited

ITEMS = range(45)


@rate_limited("10/second", mode="block")
def process(item):
    return item


if __name__ == "__main__":
    limiter, began = limiter_of(process), time.monotonic()
    estimate = limiter.eta(len(ITEMS))
    with tqdm(ITEMS, bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt}{postfix}") as bar:
        for done, item in enumerate(bar, 1):
            process(item)
            bar.set_postfix_str(f"{limiter.eta(len(ITEMS) - done):.0f} s left")
    took = time.monotonic() - began
    print(f"the first estimate was within 15%: {abs(estimate - took) < 0.15 * took}")
