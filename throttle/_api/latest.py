"""Mode "latest": of a key's calls that do not fit, the last runs when there is room."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, NamedTuple

from .._engine.call import Call
from .._engine.level import clock_of
from .._model import causes
from .._model.checks import SECOND
from .._model.errors import StoreUnavailable
from .._model.operations import Rejection
from .._model.results import RateLimitExceeded, log
from .._system.alarms import alarms_of
from .._system.clock import WaitClock
from .._system.process import Guarded
from .._system.sleepers import Sleeper, new_sleeper, running_loop, shielded, spawn
from .factory import CallFactory
from .selectors import Args, Function, Kwargs
from .targets import Kind
from .wrappers import Wrapper, call_and_await, run_call, run_call_async

# Microseconds.
_EXIT_WAIT = 2 * SECOND  # for room, after which a kept call runs without it
_AFTER_OUTAGE = SECOND  # until a kept call asks again
_CLOSE_ENOUGH = SECOND // 100  # for one alarm to serve for another


class _Kept(NamedTuple):
    """A call as it was made, so that it can be made again."""

    order: int
    new_call: Callable[[], Call]
    body: Callable[[Call], Any]
    context: Context


@dataclass(eq=False)
class _Backlog:
    """One key's calls. A kept call runs alone, so that it cannot end after a later one."""

    place: Hashable
    clock: WaitClock
    is_async: bool
    kept: _Kept | None = None
    due: int = 0  # when that may fit
    newest: int = 0  # the order of the latest call that was admitted or kept
    under_way: int = 0
    is_catching_up: bool = False
    is_last_chance: bool = False
    alarm_at: float = inf
    sleeper: Sleeper | None = None  # of the task that runs kept calls
    task: object = None


class _Attempt:
    """One try at running a call, which knows whether its body has started."""

    has_started = False
    call: Call

    def __init__(self, latest: Latest, backlog: _Backlog, kept: _Kept) -> None:
        self._latest, self._backlog, self.kept = latest, backlog, kept

    def __call__(self) -> Any:
        self.has_started = True
        self._latest.supersede(self._backlog, self.kept.order)
        return self.kept.body(self.call)


class Latest(Guarded):
    """The kept calls of one decorated function. Nothing is left of a key that has none."""

    def __init__(self, factory: CallFactory) -> None:
        super().__init__(borrowed=True)
        self._factory = factory
        self._backlogs: dict[Hashable, _Backlog] = {}

    def after_fork(self) -> None:
        self._backlogs = {}  # The parent runs them.

    def wrapper_for(self, kind: Kind) -> Wrapper:
        """Return the wrapper for a function or a coroutine function."""

        def for_function(wrapped: Function, instance: Any, args: Args, kwargs: Kwargs) -> Any:
            with self._arrival(wrapped, instance, args, kwargs, False) as (call, attempt):
                return run_call(call, attempt, (), {}, ())

        async def for_coroutine(
            wrapped: Function, instance: Any, args: Args, kwargs: Kwargs
        ) -> Any:
            awaited = partial(call_and_await, wrapped)
            with self._arrival(awaited, instance, args, kwargs, True) as (call, attempt):
                return await run_call_async(call, attempt, (), {})

        if kind == "hidden coroutine":
            return lambda *call: (for_coroutine if running_loop() else for_function)(*call)
        return for_coroutine if kind in ("coroutine", "awaitable") else for_function

    def supersede(self, backlog: _Backlog, order: int) -> None:
        """Drop a kept call that is no later than one which is starting."""
        with self.lock:
            if order >= backlog.newest:
                backlog.newest, backlog.kept = order, None

    @contextmanager
    def _arrival(
        self, wrapped: Function, instance: Any, args: Args, kwargs: Kwargs, is_async: bool
    ) -> Iterator[tuple[Call, _Attempt]]:
        new_call = partial(self._factory.new_call, instance, args, kwargs)
        call = new_call()

        def body(call: Call) -> Any:
            return self._factory.body_of(call, wrapped, instance)(*args, **kwargs)

        kept, own = _Kept(call.arrival, new_call, body, copy_context()), call.levels[0]
        place = (own.backend, own.queue_key, is_async and running_loop())
        with self.lock:
            if not (backlog := self._backlogs.get(place)):
                backlog = self._backlogs[place] = _Backlog(place, clock_of(call.levels), is_async)
            backlog.under_way += 1
            if backlog.is_catching_up:
                call.rejection = Rejection(0, cause=causes.QUEUE)
        try:
            attempt = _Attempt(self, backlog, kept)
            attempt.call = call
            yield call, attempt
            self._keep_if_rejected(backlog, call, attempt)
        finally:
            self._leave(backlog)

    def _keep_if_rejected(self, backlog: _Backlog, call: Call, attempt: _Attempt) -> None:
        if call.rejection and not attempt.has_started:
            due = backlog.clock.now() + round(call.rejection.retry_after * SECOND)
            with self.lock:
                if attempt.kept.order >= backlog.newest:
                    backlog.newest, backlog.due = attempt.kept.order, due
                    backlog.kept = None if call.never_fits() else attempt.kept

    def _leave(self, backlog: _Backlog) -> None:
        """If no other call is under way, set an alarm for the kept one, or forget the key."""
        with self.lock:
            backlog.under_way -= 1
            due, is_idle = backlog.due, not (backlog.under_way or backlog.kept)
            if is_idle and self._backlogs.get(backlog.place) is backlog:
                del self._backlogs[backlog.place]
            needs_alarm = backlog.kept and due + _CLOSE_ENOUGH < backlog.alarm_at
            if needs_alarm := needs_alarm and not backlog.under_way:
                backlog.alarm_at = due
        if backlog.is_async and backlog.kept and not backlog.sleeper:
            backlog.sleeper = new_sleeper(is_async=True)
            backlog.task = spawn(self._serve(backlog, backlog.sleeper), is_async=True)
        if is_idle and backlog.sleeper:
            backlog.sleeper.wake()
        if needs_alarm:
            alarms_of(backlog.clock).add(due, partial(self._ring, backlog, due))

    def _ring(self, backlog: _Backlog, due: int, is_last_chance: bool) -> None:
        with self.lock:
            if backlog.alarm_at != due:
                return
            backlog.alarm_at, backlog.is_last_chance = inf, is_last_chance
        if backlog.sleeper:
            backlog.sleeper.wake()
            return
        with self._catching_up(backlog) as attempt:
            result = attempt and attempt.kept.context.run(self._run, backlog, attempt)
            if inspect.iscoroutine(result):
                result.close()
                raise TypeError("it returned a coroutine, which nobody awaits: pass is_async=True")

    async def _serve(self, backlog: _Backlog, sleeper: Sleeper) -> None:
        """Run a key's kept calls in their event loop, and the last of them when that ends."""
        try:
            while backlog.kept or backlog.under_way:
                await sleeper.sleep(inf)
                await self._run_async(backlog)
        except GeneratorExit:
            raise
        except BaseException:
            backlog.is_last_chance = True
            with shielded():
                await self._run_async(backlog)
            raise
        finally:
            backlog.sleeper = None

    def _run(self, backlog: _Backlog, attempt: _Attempt) -> Any:
        with self._asking(backlog, attempt) as call:
            return run_call(call, attempt, (), {}, ())
        return attempt() if backlog.is_last_chance else None

    async def _run_async(self, backlog: _Backlog) -> None:
        with self._catching_up(backlog) as attempt:
            if attempt:
                for variable, value in attempt.kept.context.items():
                    variable.set(value)
                with self._asking(backlog, attempt) as call:
                    await run_call_async(call, attempt, (), {})
                if backlog.is_last_chance and not attempt.has_started:
                    await attempt()

    @contextmanager
    def _catching_up(self, backlog: _Backlog) -> Iterator[_Attempt | None]:
        """Yield an attempt at the kept call, unless another is under way. Its error is logged."""
        with self.lock:
            kept = backlog.kept if backlog.is_last_chance or not backlog.under_way else None
            backlog.under_way += 1
            backlog.is_catching_up = kept is not None
        try:
            yield kept and _Attempt(self, backlog, kept)
        except Exception as error:
            self.supersede(backlog, kept.order if kept else 0)
            log.error("the latest call of %s failed", self._factory.label, exc_info=error)
        finally:
            backlog.is_catching_up = False
            self._leave(backlog)

    @contextmanager
    def _asking(self, backlog: _Backlog, attempt: _Attempt) -> Iterator[Call]:
        """Yield a call for the attempt. It stays kept, if it does not get to start."""
        call = attempt.call = attempt.kept.new_call()
        if backlog.is_last_chance:
            call.options = call.options._replace(mode="block", max_wait=_EXIT_WAIT)
        try:
            yield call
        except (RateLimitExceeded, StoreUnavailable):
            if attempt.has_started:
                raise
            call.rejection = call.rejection or Rejection(_AFTER_OUTAGE)
        self._keep_if_rejected(backlog, call, attempt)
