"""`rate_limited`: checking its options, and putting the parts together."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any, TypeVar, cast

from ._call import Mode, manner_of
from ._checks import Duration, check_callback, check_text, whole
from ._clock import ClockLike
from ._definition import OnStoreError
from ._errors import LimiterRuleInvalidError
from ._events import Cost
from ._limiter import RateLimiter
from ._policy import Rules, TierOf, Tiers
from ._proxy import Limited, site_of
from ._registry import Registry
from ._registry import registry as default_registry
from ._rule import Algorithm, Rule
from ._selectors import Args, Kwargs, Parameters, Select
from ._site import Site
from ._wrappers import wrapper_for
from .stores._base import Store

F = TypeVar("F", bound="Callable[..., Any] | classmethod[Any, ..., Any]")


def rate_limited(
    max_requests: int | None = None,
    window: Duration | None = None,
    key: str | tuple[str, ...] | Callable[..., Hashable] | None = None,
    *,
    mode: Mode = "raise",
    max_wait: Duration | None = None,
    cost: Cost | str | Callable[..., Cost] = 1,
    actual_cost: Callable[[Any], Cost | None] | None = None,
    tier: str | Callable[..., str | None] | None = None,
    hold: Duration = 0,
    pause_on: Callable[[Any], Duration | None] | None = None,
    name: str | None = None,
    limiter: RateLimiter | str | Callable[..., RateLimiter] | None = None,
    registry: Registry | None = None,
    algorithm: Algorithm | None = None,
    capacity: int | None = None,
    burst: Rule | None = None,
    rules: Rules | None = None,
    tiers: Tiers | None = None,
    tier_of: TierOf | None = None,
    max_in_flight: int | None = None,
    store: Store | str | None = None,
    on_store_error: OnStoreError = "raise",
    clock: ClockLike | None = None,
) -> Callable[[F], F]:
    """Limit a function, method, coroutine or generator to `max_requests` calls per `window`.

    Durations are seconds or timedeltas. `key`, `cost`, `tier` and `limiter` take a selector: a
    parameter's name, a dotted path from one, or a function of the parameters. The options from
    `algorithm` on are those of `RateLimiter`.

    Args:
        key: Selects whose quota a call spends. With none, all calls share one.
        mode: "raise" raises `RateLimitExceeded`; "block" waits in line.
        max_wait: The longest to wait before raising.
        cost: An int (requests), ints by unit, or a selector of either.
        actual_cost: Takes the result and returns what the call really cost, or None.
        tier: Selects the name of the call's tier.
        hold: Count the call when it returns, or this long after it starts if that is sooner.
        pause_on: Takes the result or exception, and returns how long to pause the key, or None.
        name: Decorators with one name share a limiter. Alone, it joins one defined elsewhere.
        limiter: A `RateLimiter` to use, or a selector of one.
        registry: Where the limiter is kept; by default, `throttle.registry`.
    """
    if callable(max_requests) or isinstance(max_requests, classmethod):
        raise LimiterRuleInvalidError(
            f"@rate_limited on {_label(max_requests)} lacks its parentheses: "
            "write @rate_limited(10, 60) for 10 calls in 60 seconds"
        )
    settles = actual_cost is not None
    manner = manner_of(mode, max_wait, hold)._replace(refundable=settles, is_estimate=settles)
    for what, callback in (("actual_cost", actual_cost), ("pause_on", pause_on)):
        if callback is not None:
            check_callback(callback, what)
    home = default_registry if registry is None else registry
    if not isinstance(home, Registry):
        raise LimiterRuleInvalidError(f"registry is {registry!r}: use a throttle.Registry()")
    if name is not None:
        check_text(name, "name")

    options: dict[str, Any] = {
        "max_requests": max_requests,
        "window_seconds": window,
        "algorithm": algorithm,
        "capacity": capacity,
        "burst": burst,
        "tiers": tiers,
        "tier_of": tier_of,
        "rules": rules,
        "max_in_flight": max_in_flight,
        "store": store,
        "clock": clock,
        "on_store_error": None if on_store_error == "raise" else on_store_error,
    }
    options = {option: value for option, value in options.items() if value is not None}
    if limiter is not None and (options or name is not None):
        raise LimiterRuleInvalidError(
            f"limiter= was given beside {', '.join(options) or 'name'}: set that on the limiter"
        )
    model = limiter if isinstance(limiter, RateLimiter) else None
    if limiter is None and (options or name is None):
        model = RateLimiter(name=name, **options)
    selects_cost = isinstance(cost, str) or callable(cost)
    fixed_cost = 1 if selects_cost else _checked_cost(cost)
    if model is not None:
        _check_fit(model, None if selects_cost else fixed_cost, has_tier=tier is not None)

    def decorate(target: F) -> F:
        function = _function_of(target)
        label = _label(function)
        parameters = Parameters(function, label)
        site = Site(
            limiter=None,
            find_limiter=None,
            key=(lambda *call: None) if key is None else parameters.compile(key, "key"),
            key_position=parameters.position_of(key),
            cost=fixed_cost,
            find_cost=parameters.compile(cost, "cost") if selects_cost else None,
            tier=None if tier is None else parameters.compile(tier, "tier"),
            manner=manner,
            actual_cost=actual_cost,
            pause_on=pause_on,
        )
        if name is not None:
            site.limiter = home._declare(name, model, function, keyed=key is not None)
            site.find_limiter = _joining(site, home, name)
        elif model is not None:
            site.limiter = model if limiter else RateLimiter(name=label, **model._options())
            home._track(site.limiter)
        else:
            site.find_limiter = _selecting(parameters.compile(limiter, "limiter"), home)
        return cast(F, Limited(target, wrapper_for(function, site), site))

    return decorate


def limiter_of(function: Callable[..., Any]) -> RateLimiter:
    """Return the limiter of the outermost `rate_limited` on `function`."""
    site = site_of(function)
    if site is None:
        raise TypeError(f"{_label(function)} has no limiter: decorate it with @rate_limited(...)")
    instance = getattr(function, "__self__", None)
    try:
        return site.limiter or site.limiter_for(instance, (), {})
    except TypeError as error:
        raise TypeError(
            f"the limiter of {_label(function)} depends on the call: "
            "pass the method of an instance, or use the limiter that you gave it"
        ) from error


def _joining(site: Site, registry: Registry, name: str) -> Select:
    def find(instance: Any, args: Args, kwargs: Kwargs) -> RateLimiter:
        try:
            site.limiter = registry.get(name)
        except KeyError as error:
            raise LimiterRuleInvalidError(*error.args) from None
        return site.limiter

    return find


def _selecting(select: Select, registry: Registry) -> Select:
    def find(instance: Any, args: Args, kwargs: Kwargs) -> RateLimiter:
        limiter = select(instance, args, kwargs)
        if not isinstance(limiter, RateLimiter):
            raise TypeError(f"limiter= selected a {type(limiter).__name__}: select a RateLimiter")
        registry._track(limiter)
        return limiter

    return find


def _checked_cost(cost: object) -> Cost:
    if isinstance(cost, Mapping):
        return {unit: whole(cost[unit], f"cost[{unit!r}]", least=0) for unit in cost}
    return whole(cost, "cost", least=0)


def _check_fit(limiter: RateLimiter, cost: Cost | None, has_tier: bool) -> None:
    """Refuse now what would fail at every call."""
    policy = limiter._policy
    if has_tier and not policy.tiers:
        raise LimiterRuleInvalidError("tier= was given without tiers: drop it, or pass tiers=")
    if policy.tiers and not has_tier and policy.tier_of is None:
        raise LimiterRuleInvalidError("nothing chooses among the tiers: pass tier= or tier_of=")
    if cost is not None and policy.tiers:
        policy.costs(cost, "cost")
    elif cost is not None:
        policy.demand(None, cost, None)


def _function_of(target: object) -> Callable[..., Any]:
    if isinstance(target, (property, cached_property)):
        raise TypeError("@rate_limited cannot wrap a property: put it below @property")
    if isinstance(target, type):
        raise TypeError(f"@rate_limited cannot wrap the class {_label(target)}: put it on a method")
    function = target.__func__ if isinstance(target, (classmethod, staticmethod)) else target
    if not callable(function):
        raise TypeError(f"@rate_limited cannot wrap a {type(target).__name__}: use a function")
    return function


def _label(function: object) -> str:
    function = getattr(function, "func", function)  # A partial's arguments may be secrets.
    named = function if hasattr(function, "__qualname__") else type(function)
    return (
        f"{getattr(named, '__module__', None) or 'builtins'}.{getattr(named, '__qualname__', '')}"
    )
