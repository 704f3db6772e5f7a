"""The pictures in docs/."""

from collections import Counter
from pathlib import Path

import matplotlib.pyplot as plt

from throttle import RateLimiter
from throttle.testing import FixedClock

DOCS = Path(__file__).parent.parent / "docs"
OURS, OTHERS, REFUSED = "#1f6fb2", "#a7adb4", "#d1495b"


def draw_speed(results):
    """Draw a panel of bars for each title in `results`, which holds seconds by contender."""
    heights = [len(times) for times in results.values()]
    figure, panels = plt.subplots(
        len(results), sharex=True, figsize=(8, 5.2), height_ratios=heights, layout="constrained"
    )
    for panel, (title, times) in zip(panels, results.items(), strict=True):
        names = sorted(times, key=times.get, reverse=True)
        colours = [OURS if name == "throttle" else OTHERS for name in names]
        bars = panel.barh(names, [times[name] / times["throttle"] for name in names], color=colours)
        panel.bar_label(bars, fmt="%.1fx", padding=3)
        panel.set_title(title, loc="left", fontsize=10, fontweight="bold")
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].margins(x=0.08)
    panels[-1].set_xlabel("time per call, as a multiple of throttle's (less is better)")
    figure.savefig(DOCS / "speed.png", dpi=100)


def draw_learning(limit_at, seconds, runs, step=10):
    """Draw the rates at which calls were accepted and refused. `runs` has replies by contender."""
    figure, panels = plt.subplots(
        len(runs), sharex=True, sharey=True, figsize=(8, 4.2), layout="constrained"
    )
    starts = range(0, seconds, step)
    for panel, (name, replies) in zip(panels, runs.items(), strict=True):
        counts = Counter((at // step * step, status == 200) for at, status in replies)
        accepted, refused = ([counts[at, kind] / step for at in starts] for kind in (True, False))
        panel.bar(starts, accepted, step, align="edge", color=OURS, label="accepted")
        panel.bar(starts, refused, step, accepted, align="edge", color=REFUSED, label="refused")
        panel.step(
            starts, [*map(limit_at, starts)], "k", where="post", lw=1, label="the secret limit"
        )
        share = sum(refused) / (sum(accepted) + sum(refused))
        panel.set_title(f"{name}: {share:.1%} refused", loc="left", fontsize=10, fontweight="bold")
        panel.set_ylabel("calls a second")
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), ncols=3, frameon=False, loc="upper right")
    panels[-1].set_xlabel("seconds")
    figure.savefig(DOCS / "learning.png", dpi=100)


def draw_algorithms():
    attempts = [0, 7, 7.5, 8, 8.5, 9, 10, 10.5, 11, 11.5, 12, 14, 16, 17, 17.5, 18, 20, 20.5, 21]
    figure, panel = plt.subplots(figsize=(8, 2.3), layout="constrained")
    for algorithm in ("fixed_window", "token_bucket", "sliding_window"):
        clock = FixedClock()
        limiter = RateLimiter(4, 10, algorithm=algorithm, clock=clock)
        for moment in attempts:
            clock.advance(moment - clock.now())
            marker, colour = ("o", OURS) if limiter.allow("key") else ("x", OTHERS)
            panel.plot(moment, algorithm, marker, color=colour, markersize=7)
    panel.set_title("4 per 10 seconds, the same attempts: ● allowed, x refused", loc="left")
    panel.set_xlabel("seconds")
    panel.margins(y=0.25)
    panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "algorithms.png", dpi=100)


if __name__ == "__main__":
    draw_algorithms()
