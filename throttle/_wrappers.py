"""A wrapt wrapper for each kind of function. Quota is taken when the body is about to run."""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from functools import partial
from typing import Any

from ._call import Call
from ._operations import PAID, Ending
from ._runtimes import outcome_of, run_to_end, running_loop
from ._selectors import Args, Kwargs
from ._site import Site

Function = Callable[..., Any]
Wrapper = Callable[[Function, Any, Args, Kwargs], Any]


def wrapper_for(function: Function, site: Site) -> Wrapper:
    """Choose the wrapper for `function`."""
    if _is(inspect.iscoroutinefunction, function):
        wrapper = _for_coroutine(site)
    elif _is(inspect.isasyncgenfunction, function):
        wrapper = _for_async_generator(site)
    elif _is(inspect.isgeneratorfunction, function):
        wrapper = _for_generator(site)
    elif _hides_coroutine(function):
        wrapper = _for_hidden_coroutine(site)
    else:
        wrapper = _for_function(site)
    # A coroutine or generator is named after the function that made it.
    wrapper.__name__ = getattr(function, "__name__", wrapper.__name__)
    wrapper.__qualname__ = getattr(function, "__qualname__", wrapper.__qualname__)
    return wrapper


def _is(kind: Callable[[Any], bool], function: Any) -> bool:
    while isinstance(function, partial):
        function = function.func
    return kind(function) or kind(function.__class__.__call__)


def _hides_coroutine(function: Any) -> bool:
    while isinstance(function, partial):
        function = function.func
    is_async = partial(_is, inspect.iscoroutinefunction)
    return is_async(inspect.unwrap(function, stop=is_async))


def _for_function(site: Site) -> Wrapper:
    cost, at = site.plain_cost, site.key_position

    def wrapper(wrapped: Function, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        # These four lines are in the coroutine's wrapper too: a shared function would slow both.
        gate = (site.limiter or site.limiter_for(instance, args, kwargs))._gate
        key = args[at] if instance is None and at < len(args) else site.key(instance, args, kwargs)
        demand = None if gate.waiting else gate.quick.get(cost)
        verdict = None if demand is None else gate.book.take(key, demand)
        if verdict is PAID:
            return wrapped(*args, **kwargs)
        call = site.call_at(gate, key, verdict, instance, args, kwargs)
        try:
            run_to_end(call.start(False))
            result = wrapped(*args, **kwargs)
            site.returned(call, result)
        except BaseException as error:
            site.raised(call, error)
            raise
        return result

    return wrapper


def _for_coroutine(site: Site) -> Wrapper:
    cost, at = site.plain_cost, site.key_position

    async def wrapper(wrapped: Function, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        gate = (site.limiter or site.limiter_for(instance, args, kwargs))._gate
        key = args[at] if instance is None and at < len(args) else site.key(instance, args, kwargs)
        demand = None if gate.waiting else gate.quick.get(cost)
        verdict = None if demand is None else gate.book.take(key, demand)
        if verdict is PAID:
            return await wrapped(*args, **kwargs)
        call = site.call_at(gate, key, verdict, instance, args, kwargs)
        try:
            await call.start(True)
            result = await wrapped(*args, **kwargs)
            work = site.returned(call, result)
        except BaseException as error:
            if work := site.raised(call, error):
                await outcome_of(work)
            raise
        if work:
            await outcome_of(work)
        return result

    return wrapper


def _for_hidden_coroutine(site: Site) -> Wrapper:
    """Wrap a sync function that wraps an async one, and so probably returns a coroutine."""
    in_loop = _for_coroutine(site)

    async def call_and_await(wrapped: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = wrapped(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    async def end_after(call: Call, coroutine: Awaitable[Any]) -> Any:
        call.set_active(True)
        try:
            result = await coroutine
        except BaseException as error:
            site.raised(call, error)
            raise
        site.returned(call, result)
        return result

    def wrapper(wrapped: Function, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        if running_loop():
            return in_loop(partial(call_and_await, wrapped), instance, args, kwargs)
        call = site.new_call(instance, args, kwargs)
        try:
            run_to_end(call.start(False))
            result = wrapped(*args, **kwargs)
        except BaseException as error:
            site.raised(call, error)
            raise
        if not inspect.iscoroutine(result):
            site.returned(call, result)
            return result
        call.set_active(False)
        rest = end_after(call, result)
        weakref.finalize(rest, call.end, Ending.FAILED)  # in case it is never awaited
        return rest

    return wrapper


def _for_generator(site: Site) -> Wrapper:
    def wrapper(
        wrapped: Function, instance: Any, args: Args, kwargs: Kwargs
    ) -> Generator[Any, Any, Any]:
        inner = wrapped(*args, **kwargs)
        call = site.new_call(instance, args, kwargs)
        item = sent = None
        try:
            run_to_end(call.start(False))
            step = inner.send
            while True:
                try:
                    item = step(sent)
                except StopIteration as stop:
                    site.returned(call, item if stop.value is None else stop.value)
                    return stop.value
                call.set_active(False)
                try:
                    step, sent = inner.send, (yield item)
                except GeneratorExit:
                    call.set_active(True)
                    inner.close()
                    raise
                except BaseException as error:
                    step, sent = inner.throw, error
                call.set_active(True)
        except BaseException as error:
            site.raised(call, error)
            raise

    return wrapper


def _for_async_generator(site: Site) -> Wrapper:
    async def wrapper(
        wrapped: Function, instance: Any, args: Args, kwargs: Kwargs
    ) -> AsyncGenerator[Any, Any]:
        inner = wrapped(*args, **kwargs)
        call = site.new_call(instance, args, kwargs)
        item = None
        try:
            await call.start(True)
            step = _first_step(inner)
            while True:
                try:
                    item = await step
                except StopAsyncIteration:
                    break
                call.set_active(False)
                try:
                    step = inner.asend((yield item))
                except GeneratorExit:
                    call.set_active(True)
                    await inner.aclose()
                    # `aclose` is awaited, so the slot can be free by the time it returns.
                    if work := call.end(Ending.FAILED):
                        await outcome_of(work)
                    raise
                except BaseException as error:
                    step = inner.athrow(error)
                call.set_active(True)
            work = site.returned(call, item)
        except BaseException as error:
            if work := site.raised(call, error):
                await outcome_of(work)
            raise
        if work:
            await outcome_of(work)

    return wrapper


def _first_step(inner: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    # The wrapper closes `inner`. Were the loop to learn of it, both would at shutdown.
    hooks = sys.get_asyncgen_hooks()
    try:
        sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
