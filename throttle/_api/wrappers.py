"""A wrapt wrapper for each kind of function. Quota is taken when the body is about to run."""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Container, Generator, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, NamedTuple

from .._engine.call import Call, CallState
from .._model.operations import PAID, Ending, Rejection
from .._system.sleepers import run_to_end, running_loop
from .factory import SKIPPED, CallFactory
from .selectors import Args, Function, Kwargs
from .targets import Kind

Wrapper = Callable[[Function, Any, Args, Kwargs], Any]


class _Later(NamedTuple):
    """What to do about a plain function whose result does the work later.

    `wrapper_for` is for the calls to come, and `finish` runs the result of one that has started.
    """

    wrapper_for: Callable[[CallFactory], Wrapper]
    finish: Callable[[Call, Any, Function], Any]


def wrapper_for(kind: Kind, factory: CallFactory) -> Wrapper:
    """Return the wrapper for a kind of function."""
    return _BUILDERS[kind](factory)


def run_call(
    call: Call, body: Function, args: Args, kwargs: Kwargs, goes_on: Container[type]
) -> Any:
    """Run `body` as a sync call, until it need not go again. Results in `goes_on` leave it open."""
    with call:
        if run_to_end(call.acquire()):
            return None
        while True:
            try:
                result = body(*args, **kwargs)
            except Exception as error:
                if not run_to_end(call.finish(Ending.FAILED, error)):
                    raise
            else:
                if type(result) in goes_on or not run_to_end(call.finish(Ending.RETURNED, result)):
                    return result


async def run_call_async(call: Call, body: Function, args: Args, kwargs: Kwargs) -> Any:
    """Do as `run_call`, for a task. One body would do, but a coroutine turns StopIteration bad."""
    call.is_async = True
    with call:
        if await _start(call):
            return None
        while True:
            try:
                result = await body(*args, **kwargs)
            except Exception as error:
                if not await call.finish(Ending.FAILED, error):
                    raise
            else:
                if not await call.finish(Ending.RETURNED, result):
                    return result


async def _start(call: Call) -> Rejection | None:
    """Acquire a call, or resume one that a plain function has begun. Return why it is skipped."""
    if call.state is CallState.WAITING:
        return await call.acquire()
    call.set_active(True)
    return None


def _for_function(factory: CallFactory, later: Mapping[type, _Later]) -> Wrapper:
    """Wrap a plain function. Once it has returned a type in `later`, it counts as of that kind."""
    at, figures = factory.key_position, factory.shortcut_figures
    # By the instance's class, since a sync and an async client may share a method.
    proven: dict[type, Wrapper] = {}

    def wrapper(wrapped: Function, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        if proven and (other := proven.get(type(instance))):
            return other(wrapped, instance, args, kwargs)
        # These four lines are in the coroutine's wrapper too: a shared function would slow both.
        core = factory.core or factory.core_for(instance, args, kwargs)
        key = (
            args[at] if instance is None and at < len(args) else factory.key(instance, args, kwargs)
        )
        charges = None if core.waiting else core.shortcut.get(factory.plain_cost)
        answer = None if charges is None else core.backend.try_acquire(key, charges, figures)
        call = (
            None if answer is PAID else factory.call_at(core, key, answer, instance, args, kwargs)
        )
        if call is None:
            result = wrapped(*args, **kwargs)
        elif call is SKIPPED:
            return None
        else:
            wrapped = factory.body_of(call, wrapped, instance) if core.pool else wrapped
            result = run_call(call, wrapped, args, kwargs, later)
        if type(result) not in later:
            return result
        kind = later[type(result)]
        proven[type(instance)] = kind.wrapper_for(factory)
        if call is None:
            return result
        call.set_active(False)
        rest = kind.finish(call, result, partial(wrapped, *args, **kwargs))
        weakref.finalize(rest, call.cancel)  # in case it is never run
        return rest

    return wrapper


def _for_coroutine(factory: CallFactory) -> Wrapper:
    at, figures = factory.key_position, factory.shortcut_figures

    async def wrapper(wrapped: Function, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        core = factory.core or factory.core_for(instance, args, kwargs)
        key = (
            args[at] if instance is None and at < len(args) else factory.key(instance, args, kwargs)
        )
        is_closed = core.waiting or core.needs_io  # whose I/O would block the loop
        charges = None if is_closed else core.shortcut.get(factory.plain_cost)
        answer = None if charges is None else core.backend.try_acquire(key, charges, figures)
        call = (
            None if answer is PAID else factory.call_at(core, key, answer, instance, args, kwargs)
        )
        if call is None:
            return await wrapped(*args, **kwargs)
        wrapped = factory.body_of(call, wrapped, instance) if core.pool else wrapped
        return None if call is SKIPPED else await run_call_async(call, wrapped, args, kwargs)

    return wrapper


async def call_and_await(wrapped: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that need not be async, and await its result if that can be."""
    result = wrapped(*args, **kwargs)
    return await result if inspect.isawaitable(result) else result


def _for_awaitable(factory: CallFactory) -> Wrapper:
    """Wrap a sync function whose result is awaited."""
    in_loop = _for_coroutine(factory)
    return lambda wrapped, *call: in_loop(partial(call_and_await, wrapped), *call)


def _for_hidden_coroutine(factory: CallFactory) -> Wrapper:
    """Wrap a sync function that wraps an async one, and so probably returns a coroutine."""
    in_loop, outside = _for_awaitable(factory), _for_function(factory, _COROUTINES)
    return lambda *call: in_loop(*call) if running_loop() else outside(*call)


async def _finish_coroutine(call: Call, coroutine: Any, again: Function) -> Any:
    coroutines = [coroutine]
    return await run_call_async(call, lambda: coroutines.pop() if coroutines else again(), (), {})


def _for_generator(factory: CallFactory) -> Wrapper:
    def wrapper(
        wrapped: Function, instance: Any, args: Args, kwargs: Kwargs
    ) -> Generator[Any, Any, Any]:
        return (yield from _run_generator(*_prepare(factory, wrapped, instance, args, kwargs)))

    return wrapper


def _prepare(
    factory: CallFactory, wrapped: Function, instance: Any, args: Args, kwargs: Kwargs
) -> tuple[Call, Any, Function]:
    """Return a call, its generator, and what makes that again.

    Bad arguments so fail before anything is spent, unless a pool has yet to choose one of them.
    """
    call = factory.new_call(instance, args, kwargs)
    body = factory.body_of(call, wrapped, instance)
    again = partial(body, *args, **kwargs)
    return call, again() if body is wrapped else None, again


def _run_generator(call: Call, inner: Any, again: Function) -> Generator[Any, Any, Any]:
    item, sent = None, None
    try:
        run_to_end(_start(call))
        step = (inner := inner or again()).send
        while True:
            try:
                item = step(sent)
            except Exception as error:
                is_done = isinstance(error, StopIteration)
                value = error.value if isinstance(error, StopIteration) else None
                result = item if value is None else value
                ending = (Ending.RETURNED, result) if is_done else (Ending.FAILED, error)
                if run_to_end(call.finish(*ending)):
                    inner = again()
                    step = inner.send
                    continue
                if is_done:
                    return value
                raise
            call.prepare_repeat = None  # An item cannot be taken back.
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
        run_to_end(call.finish_block(type(error), error))
        raise


def _for_hidden_generator(factory: CallFactory) -> Wrapper:
    """Wrap a plain function that has returned a generator."""

    def inside(wrapped: Function, /, *args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from wrapped(*args, **kwargs))

    limited = _for_generator(factory)
    return lambda wrapped, *call: limited(partial(inside, wrapped), *call)


def _for_async_generator(factory: CallFactory) -> Wrapper:
    def wrapper(wrapped: Function, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        prepare = partial(_prepare, factory, wrapped, instance, args, kwargs)
        generator: Any = _run_async_generator(None, None, prepare)
        generator.__name__, generator.__qualname__ = wrapper.__name__, wrapper.__qualname__
        return generator

    return wrapper


async def _run_async_generator(
    call: Call | None, inner: Any, again: Function
) -> AsyncGenerator[Any, Any]:
    """Run a call that has started with `inner`, or else what `again` prepares."""
    if call is None:
        call, inner, again = again()
    call.is_async, item = True, None
    with call:
        await _start(call)
        step = _first_step(inner := inner or again())
        while True:
            try:
                item = await step
            except Exception as error:
                is_done = isinstance(error, StopAsyncIteration)
                ending = (Ending.RETURNED, item) if is_done else (Ending.FAILED, error)
                if await call.finish(*ending):
                    step = _first_step(inner := again())
                    continue
                if is_done:
                    return
                raise
            call.prepare_repeat = None  # An item cannot be taken back.
            call.set_active(False)
            try:
                step = inner.asend((yield item))
            except GeneratorExit:
                call.set_active(True)
                await inner.aclose()
                # `aclose` is awaited, so the slot can be free by the time it returns.
                await call.finish(Ending.FAILED)
                raise
            except BaseException as error:
                step = inner.athrow(error)
            call.set_active(True)


def _first_step(inner: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    # The wrapper closes `inner`. Were the loop to learn of it, both would at shutdown.
    hooks = sys.get_asyncgen_hooks()
    try:
        sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def _for_context_manager(factory: CallFactory) -> Wrapper:
    def inside(wrapped: Function, /, *args: Any, **kwargs: Any) -> Generator[Any, Any, None]:
        with wrapped(*args, **kwargs) as value:
            yield value

    limited = contextmanager(_for_generator(factory))
    return lambda wrapped, *call: limited(partial(inside, wrapped), *call)


def _for_async_context_manager(factory: CallFactory) -> Wrapper:
    async def inside(wrapped: Function, /, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        async with wrapped(*args, **kwargs) as value:
            yield value

    limited = asynccontextmanager(_for_async_generator(factory))
    return lambda wrapped, *call: limited(partial(inside, wrapped), *call)


_COROUTINES: Mapping[type, _Later] = {CoroutineType: _Later(_for_awaitable, _finish_coroutine)}
_GENERATORS: Mapping[type, _Later] = {
    GeneratorType: _Later(_for_hidden_generator, _run_generator),
    AsyncGeneratorType: _Later(_for_async_generator, _run_async_generator),
}

_BUILDERS: dict[Kind, Callable[[CallFactory], Wrapper]] = {
    "function": partial(_for_function, later={}),
    "unsure function": partial(_for_function, later=_COROUTINES),
    "coroutine": _for_coroutine,
    "awaitable": _for_awaitable,
    "hidden coroutine": _for_hidden_coroutine,
    "hidden generator": partial(_for_function, later={**_COROUTINES, **_GENERATORS}),
    "generator": _for_generator,
    "async generator": _for_async_generator,
    "context manager": _for_context_manager,
    "async context manager": _for_async_context_manager,
}
