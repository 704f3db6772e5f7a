"""An internal function that each user may call as often as their plan allows."""

from dataclasses import dataclass

from throttle import RateLimitExceeded, Rule, rate_limited


@dataclass
class User:
    name: str
    plan: str


@rate_limited(
    tiers={
        "free": Rule(2, 60),
        "pro": Rule(5, 60, burst=Rule(2, 3600)),
        "enterprise": [Rule(100, 60), Rule(10_000, 86_400)],
    },
    key="user.name",
    tier="user.plan",
)
def export_report(user):
    return f"report for {user.name}"


if __name__ == "__main__":
    for user in (User("a", "free"), User("b", "pro"), User("c", "enterprise")):
        done = 0
        try:
            for _ in range(10):
                export_report(user)
                done += 1
            print(f"{user.plan}: {done} exports")
        except RateLimitExceeded as refused:
            print(f"{user.plan}: {done} exports, then retry after {refused.retry_after:.0f} s")
