"""One call: admitted, corrected and finished."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any
from weakref import ref

from .._model.checks import SECOND, Cost
from .._model.errors import RateLimitExceeded
from .._model.events import Event
from .._model.operations import (
    FAILED,
    JOINS,
    PASSES_BY,
    RETURNED,
    RUNNING,
    Operation,
    Pause,
    Refusal,
    Renew,
    Standing,
)
from .._system.locks import clean_up_elsewhere
from .._system.process import process
from .._system.sleepers import run_to_end
from . import outcomes
from .admission import Admission
from .level import Level, in_groups
from .line import lines
from .listeners import log_failure
from .slots import SlotUse, enclosing_use, generator_around
from .wait import Wait

UNSEEN: Any = object()  # the outcome of a block, or of a call that was cut short

# The latest call that has been admitted, but whose body an inner limiter has yet to let start.
_unstarted: ContextVar[ref[Call] | None] = ContextVar("throttle_unstarted", default=None)


class Call(Admission):
    """Follow `start` with `end`, and call `abandon` if anything at all is raised meanwhile.

    One interrupt can strike only one of the two, so whatever the call had is always given back.
    """

    is_admitted = is_over = was_refused = False
    outlived_by: Callable[[object], bool] | None = None  # tells a result whose work goes on
    _ending = RUNNING
    _is_open = False  # whether its end matters
    _awaits_reply = False  # whether a learner is yet to hear of it
    _is_awaited = False  # whether the store is to hear of its end even if there is no news
    _has_begun = False
    _pause = _waited = _attempts = 0
    _wait: Wait | None = None
    _outer: Call | None = None

    @property
    def has_retries(self) -> bool:
        """Whether it may go again, should the vendor refuse it."""
        is_cancelled = self.order < self.levels[0].core.cancelled_before
        return self._attempts < self.terms.retries and not is_cancelled

    def start(self) -> None:
        """Get a sync call admitted, or raise."""
        if not self.starts_at_once():
            run_to_end(self.wait_to_start())

    def starts_at_once(self) -> bool:
        """Admit the call if that takes no I/O and no waiting."""
        level = self.levels[0]
        core = level.core
        if not core.is_simple or level.home.lines or self.refusal or self.terms.is_inner:
            return False
        if level.policy.max_in_flight:
            self._find_enclosing(level)
        if self.ask_at_once():
            return False
        self._enter()
        if core.listeners.all:
            self._tell_of(None, 0)
        return True

    async def wait_to_start(self) -> None:
        """Get the call admitted, waiting if it may, or raise."""
        if refusal := await self.admit():
            key, name = self.levels[0].key, self.levels[self.blamed].core.name
            raise RateLimitExceeded(refusal.retry_after, key=key, name=name, rule=refusal.rule)

    async def admit(self) -> Refusal | None:
        """Get the call admitted, waiting if it may. Return why not."""
        levels, terms, waited = self.levels, self.terms, 0
        self.is_over = False
        for level in levels:
            if level.policy.max_in_flight:
                self._find_enclosing(level)
        is_refused = self.refusal is not None  # by a shortcut
        if not (is_refused or terms.blocks):
            is_refused = await self.pass_by() is not None
        elif terms.blocks:
            for level in levels:
                is_refused = is_refused or level.key in level.home.lines
            if not is_refused:
                role = JOINS if self.is_remote else PASSES_BY
                is_refused = (
                    await self.ask([Standing(role, self.priority)] * len(levels)) is not None
                )
            if is_refused:
                left = terms.max_wait and max(0, terms.max_wait - self._waited)
                self._wait = wait = Wait(self, left)
                is_refused = await wait.run() is not None
                self._wait = None
                if terms.retries or levels[0].core.listeners.all:
                    self._waited += (waited := wait.clock.now() - wait.began)
        if is_refused:
            self.withdraw(levels)
        else:
            if terms.is_inner:
                outer = (latest := _unstarted.get()) and latest()
                self._outer = outer if outer and outer.terms.inner is terms else None
            self._enter()
            if terms.is_inner and not terms.inner:
                await self._begin_outer_calls()
        refusal = self.refusal if is_refused else None
        if levels[0].core.listeners.all:
            self._tell_of(refusal, waited)
        return refusal

    async def goes_again(self) -> bool:
        """After the vendor has refused it, get the call admitted anew. Say whether it was."""
        if not self.has_retries:
            return False
        self._attempts += 1
        self.is_admitted = self.was_refused = self._has_begun = False
        self.id, self.refusal, self._ending = process.next_id(), None, RUNNING
        for level in self.levels:
            level.start_over()
        if await self.admit():
            self.abandon()
        return self.is_admitted

    def set_active(self, is_active: bool) -> None:
        """Note that a generator resumes or yields. In between, other calls are not nested in it."""
        for level in self.levels:
            if level.use and is_active:
                level.use.activate()
            elif level.use:
                level.use.is_active = False

    def bind_to(self, frame: FrameType) -> None:
        """Note the frame that entered a block, which encloses others only while that runs."""
        for level in self.levels:
            if level.use:
                level.use.generator = generator_around(frame)

    def settle(self, actual_cost: Cost) -> None:
        """Correct the call's cost, without ending it."""
        outcomes.correct(self.levels, actual_cost)
        self._send_news()

    def observe(self, outcome: object) -> None:
        """Learn from a reply, without ending the call."""
        self._hear(outcome)
        self._send_news()

    def end(
        self, ending: int, outcome: object = UNSEEN, keeps_slot: bool = False
    ) -> Awaitable[None] | None:
        """End the call, or all but its slot. Return what its task is to await, if anything."""
        terms = self.terms
        if self.outlived_by and self.outlived_by(outcome):
            self.set_active(False)
            return None
        # A call that an inner limiter never let start has no request on its way to hold for.
        self._ending = RETURNED if terms.inner and not self._has_begun else ending
        if not self._is_open:
            self.is_over = True
            return None
        frees_slot = not (keeps_slot and any(level.use for level in self.levels))
        if terms.actual_cost and ending == RETURNED:
            outcomes.read_cost(self.levels, terms, outcome)
        if terms.pause_on and outcome is not UNSEEN:
            self._pause = outcomes.read_pause(self.levels, terms, outcome)
        if self._awaits_reply:
            if outcome is not UNSEEN:
                self._hear(outcome)
            elif ending == RETURNED:
                outcomes.accept(self.levels)
        if not self.is_remote:
            self._post(frees_slot)
            return None
        work = self._deliver(frees_slot)
        return work if self.is_async else run_to_end(work)

    def leave(
        self, kind: type[BaseException] | None, outcome: object = UNSEEN
    ) -> Awaitable[None] | None:
        """End the call as a block ends: normally, or by an exception of `kind`. Return as `end`."""
        if self.is_over:
            return None
        if kind is None or (self.is_admitted and issubclass(kind, Exception)):
            return self.end(RETURNED if kind is None else FAILED, outcome)
        # A cancelled task cannot wait, and the collector may close a generator anywhere.
        self.abandon(may_wait=not self.is_async and kind is not GeneratorExit)
        return None

    def abandon(self, may_wait: bool = False) -> None:
        """Give back whatever the call still has. Only a sync caller `may_wait` for the store."""
        if self.is_over:
            return
        # The collector ends calls this way, and may do so in the middle of anything.
        guards: list[Any] = [
            lines,
            *(each for level in self.levels for each in (level.issuer, level.home.traffic)),
        ]
        if any(guard.is_held() for guard in guards):
            clean_up_elsewhere(self.abandon)
            return
        if self._wait:
            self._wait.leave()
        has_begun = self._has_begun or not self.terms.inner
        self._ending = self._ending or (FAILED if has_begun else RETURNED)
        if not self.is_admitted:
            self.withdraw(self.levels)
        if self.is_admitted and may_wait and self.is_remote:
            run_to_end(self._deliver(True))
        else:
            self._post(True)

    def _find_enclosing(self, level: Level) -> None:
        if self.terms.nests and not level.use:
            outer = enclosing_use(level.home.traffic.used_by_tasks, level.key)
            level.use = outer and outer.share()

    def _enter(self) -> None:
        """Take up what the levels have granted."""
        terms = self.terms
        if terms.is_open:
            self._is_open, self._is_awaited = True, terms.first_hold != 0
        for level in self.levels:
            take, use = level.take, level.use
            assert take
            if take.max_in_flight:
                tasks = level.home.traffic.used_by_tasks
                use = level.use = SlotUse(tasks, level.key, self.id, level.issuer)
            if use:
                self._is_open = True
                if terms.nests:
                    use.activate()
            if take.reports:
                self._is_open = self._awaits_reply = True
            if terms.is_estimate:
                level.home.traffic.open_estimate(level.key, self.id)
        self.is_admitted = True
        if terms.inner:
            _unstarted.set(ref(self))

    async def _begin_outer_calls(self) -> None:
        """Have the limits stacked above this one count their calls from now, as the body starts."""
        outer = self._outer
        while outer and outer.is_admitted and not (outer._has_begun or outer.is_over):
            outer._has_begun = True
            renew = Renew(outer.id, outer.terms.hold)
            await outer._send([(level, renew) for level in outer.levels], self.is_async)
            outer = outer._outer

    def _hear(self, outcome: object) -> None:
        self._awaits_reply = False
        if refusal := outcomes.read_feedback(self.levels, outcome):
            self.was_refused = True
            own = self.levels[0]
            event = Event(
                "refused_by_server", own.core.name, own.key, self.cost, 0.0, refusal.retry_after
            )
            own.core.listeners.tell(event)

    def _send_news(self) -> None:
        if self.is_remote and not self.is_async:
            run_to_end(self._deliver(False))
        else:
            self._post(False)
            if self.is_remote:  # Leaving the block then waits until the store has it.
                self._is_open = self._is_awaited = True

    def _post(self, frees_slot: bool) -> None:
        """Tell the stores how far the call has come, without waiting for a shared one."""
        if self._pause:
            own = self.levels[0]
            own.home.accounts.post([(own.home.accounts, own.key, Pause(self._pause))])
            self._tell_of_pause()
        for level in self.levels:
            issuer = level.issuer
            if finish := level.finish(self.id, self._ending, frees_slot, self._is_awaited):
                if issuer.is_shared:
                    issuer.post([(issuer, level.key, finish)])
                elif self.terms.refundable:
                    level.note_landing(issuer.apply(level.key, finish)[0])
                else:
                    issuer.apply(level.key, finish)
            if frees_slot and self.terms.is_estimate:
                level.home.traffic.close_estimate(level.key, self.id)
            if level.home.lines:
                level.wake_line()
        self.is_over = self.is_over or frees_slot

    async def _deliver(self, frees_slot: bool) -> None:
        """Do as `_post`, and wait for the stores' answers."""
        own = self.levels[0]
        if self._pause:  # First, so that nobody gets the freed slot in between.
            try:
                pause = (own.home.accounts, own.key, Pause(self._pause))
                await own.home.accounts.run([pause], self.is_async, own.wake_line)
            except Exception as error:
                log_failure(own.core.name, "pausing", error)
            self._tell_of_pause()
        finishes = [
            (level, level.finish(self.id, self._ending, frees_slot, self._is_awaited))
            for level in self.levels
        ]
        await self._send([(level, each) for level, each in finishes if each], self.is_async)
        for level in self.levels if frees_slot and self.terms.is_estimate else ():
            level.home.traffic.close_estimate(level.key, self.id)
            level.wake_line()
        self.is_over = self.is_over or frees_slot

    async def _send(self, operations: Sequence[tuple[Level, Operation]], is_async: bool) -> None:
        levels = [level for level, _ in operations]
        for group in in_groups([(level.issuer, level.key, each) for level, each in operations]):
            sent, levels = levels[: len(group)], levels[len(group) :]
            try:
                answers = await group[0][0].run(group, is_async, self._wake_lines)
            except Exception as error:
                log_failure(self.levels[0].core.name, "settling a call", error)
                continue
            for level, answer in zip(sent, answers, strict=True):
                level.note_landing(answer[0] if isinstance(answer, Sequence) else answer)

    def _wake_lines(self) -> None:
        for level in self.levels:
            level.wake_line()

    def _tell_of_pause(self) -> None:
        own, seconds, self._pause = self.levels[0], self._pause / SECOND, 0
        own.core.listeners.tell(Event("paused", own.core.name, own.key, retry_after=seconds))

    def _tell_of(self, refusal: Refusal | None, waited: int) -> None:
        own = self.levels[0]
        details = (own.key, self.cost, waited / SECOND)
        if refusal:
            name = self.levels[self.blamed].core.name
            event = Event("rejected", name, *details, refusal.retry_after, refusal.rule)
        else:
            event = Event("allowed", own.core.name, *details)
        own.core.listeners.tell(event)
