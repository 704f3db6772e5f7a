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
from .._model.operations import PASSING_BY, Ending, Operation, Pause, Refusal, Renew, Role, Standing
from .._system.locks import clean_up_elsewhere
from .._system.process import process
from .._system.sleepers import run_to_end
from . import outcomes
from .admission import Admission
from .level import Level, in_groups
from .line import lines
from .listeners import log_failure
from .slots import SlotUse, enclosing_use, generator_around
from .terms import Terms
from .wait import Wait

UNSEEN: Any = object()  # the outcome of a block, or of a call that was cut short

# The latest call that has been admitted, but whose body an inner limiter has yet to let start.
_unstarted: ContextVar[ref[Call] | None] = ContextVar("throttle_unstarted", default=None)


class Call(Admission):
    """Follow `start` with `end`, and call `abandon` if anything at all is raised meanwhile.

    One interrupt can strike only one of the two, so whatever the call had is always given back.
    """

    __slots__ = (
        *("is_admitted", "is_over", "was_refused", "_ending", "_is_open", "_is_heard", "_pause"),
        *(
            "_wait",
            "_waited",
            "_attempts",
            "_outer",
            "_has_begun",
            "_has_posted",
            "outlived_by",
            "__weakref__",
        ),
    )

    def __init__(self, levels: list[Level], cost: Cost, priority: int, terms: Terms) -> None:
        Admission.__init__(self, levels, cost, priority, terms)
        self.is_admitted = self.is_over = self.was_refused = self._is_heard = False
        self._has_posted, self._has_begun = False, not terms.inner
        self._ending = self._pause = self._waited = self._attempts = 0
        self._wait: Wait | None = None
        self.outlived_by: Callable[[object], bool] | None = None  # tells a result that goes on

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
        """Admit the call if that takes no I/O, no waiting and no telling."""
        level = self.levels[0]
        if self.is_admitted:  # Its work goes on in another form.
            self.set_active(True)
            return True
        if self.is_remote or self.refusal or self.terms.is_inner or level.home.lines:
            return False
        if level.core.parent or level.core.listeners.all:
            return False
        self._find_enclosing(level)
        verdict = level.issuer.apply(level.key, self.take_for(level, PASSING_BY))
        if type(verdict) is Refusal:
            self.refusal, level.take = verdict, None
            return False
        level.receipt = verdict
        self._enter()
        return True

    async def wait_to_start(self) -> None:
        """Get the call admitted, waiting if it may, or raise."""
        if refusal := await self.admit():
            key, name = self.levels[0].key, self.levels[self.blamed].core.name
            raise RateLimitExceeded(refusal.retry_after, key=key, name=name, rule=refusal.rule)

    async def admit(self) -> Refusal | None:
        """Get the call admitted, waiting if it may. Return why not."""
        levels, terms, waited = self.levels, self.terms, 0
        for level in levels:
            self._find_enclosing(level)
        is_refused = self.refusal is not None  # by a shortcut
        if not (is_refused or terms.blocks):
            is_refused = await self.pass_by() is not None
        elif terms.blocks:
            is_refused = is_refused or any(level.key in level.home.lines for level in levels)
            if not is_refused:
                role = Role.JOINS if self.is_remote else Role.PASSES_BY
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
        self.is_admitted = self.is_over = self.was_refused = self._is_heard = False
        self.id, self.refusal, self._ending = process.next_id(), None, Ending.RUNNING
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
        self._ending = ending
        if not self._is_open:
            self.is_over = True
            return None
        keeps_slot = keeps_slot and any(level.use for level in self.levels)
        if outcome is not UNSEEN:
            if terms.actual_cost and ending == Ending.RETURNED:
                outcomes.read_cost(self.levels, terms, outcome)
            if terms.pause_on:
                self._pause = outcomes.read_pause(self.levels, terms, outcome)
        if not self._is_heard:
            if outcome is not UNSEEN:
                self._hear(outcome)
            elif ending == Ending.RETURNED:
                outcomes.accept(self.levels)
        if not self.is_remote:
            self._post(not keeps_slot)
            return None
        work = self._deliver(not keeps_slot)
        return work if self.is_async else run_to_end(work)

    def leave(
        self, kind: type[BaseException] | None, outcome: object = UNSEEN
    ) -> Awaitable[None] | None:
        """End the call as a block ends: normally, or by an exception of `kind`. Return as `end`."""
        if self.is_over:
            return None
        if kind is None or (self.is_admitted and issubclass(kind, Exception)):
            return self.end(Ending.RETURNED if kind is None else Ending.FAILED, outcome)
        # A cancelled task cannot wait, and the collector may close a generator anywhere.
        self.abandon(may_wait=not self.is_async and kind is not GeneratorExit)
        return None

    def abandon(self, may_wait: bool = False) -> None:
        """Give back whatever the call still has. Only a sync caller `may_wait` for the store."""
        if self.is_over:
            return
        if self._wait:
            self._wait.leave()
        self._ending = self._ending or Ending.FAILED
        if self.is_admitted and may_wait and self.is_remote:
            run_to_end(self._deliver(True))
        else:
            self._post(True)

    def _find_enclosing(self, level: Level) -> None:
        if level.policy.max_in_flight and self.terms.has_end and self.terms.nests and not level.use:
            outer = enclosing_use(level.home.traffic.used_by_tasks, level.key)
            level.use = outer and outer.share()

    def _enter(self) -> None:
        """Take up what the levels have granted."""
        terms, is_heard = self.terms, True
        is_open = terms.hold or terms.pause_on or terms.is_estimate or terms.inner
        for level in self.levels:
            take, traffic = level.take, level.home.traffic
            if take and take.max_in_flight:
                level.use = SlotUse(traffic.used_by_tasks, level.key, self.id, level.issuer)
            if level.use:
                is_open = True
                if terms.nests:
                    level.use.activate()
            if take and take.reports:
                is_open, is_heard = True, False
            if terms.is_estimate:
                traffic.open_estimate(level.key, self.id)
        self._is_open, self._is_heard, self._has_begun = bool(is_open), is_heard, not terms.inner
        self.is_admitted, self.is_over = True, False
        if terms.is_inner:
            outer = (latest := _unstarted.get()) and latest()
            self._outer = outer if outer and outer.terms.inner is terms else None
        if terms.inner:
            _unstarted.set(ref(self))

    async def _begin_outer_calls(self) -> None:
        """Have the limits stacked above this one count their calls from now, as the body starts."""
        outer = self._outer
        while outer and outer.is_admitted and not (outer._has_begun or outer.is_over):
            outer._has_begun = True
            renew = Renew(outer.id, outer.terms.hold)
            await outer._send([(level, renew) for level in outer.levels], self.is_async)
            outer = outer._outer if outer.terms.is_inner else None

    def _hear(self, outcome: object) -> None:
        self._is_heard = True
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
                self._is_open = self._has_posted = True

    def _finish(self, level: Level, frees_slot: bool) -> Operation | None:
        terms, ending = self.terms, self._ending
        if ending and not self._has_begun:
            ending = Ending.RETURNED  # No request can be on its way, so the hold need not last.
        is_open = terms.hold > 0 or terms.inner is not None or self._has_posted
        return level.finish(self.id, ending, frees_slot, is_open)

    def _post(self, frees_slot: bool) -> None:
        """Tell the stores how far the call has come, without waiting for a shared one."""
        levels = self.levels
        for level in levels:
            if lines.is_held() or level.issuer.is_held() or level.home.traffic.is_held():
                clean_up_elsewhere(self._post, frees_slot)
                return
        if not self.is_admitted:
            self.withdraw(levels)
        if self._pause:
            accounts = levels[0].home.accounts
            accounts.post([(accounts, levels[0].key, Pause(self._pause))])
            self._tell_of_pause()
        for level in levels:
            if finish := self._finish(level, frees_slot):
                if level.issuer.is_shared:
                    level.issuer.post([(level.issuer, level.key, finish)])
                else:
                    stamp = level.issuer.apply(level.key, finish)[0]
                    if self.terms.refundable:
                        level.note_landing(stamp)
        self._close(frees_slot, wakes=True)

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
        finishes = [(level, self._finish(level, frees_slot)) for level in self.levels]
        await self._send([(level, each) for level, each in finishes if each], self.is_async)
        self._close(frees_slot, wakes=self.terms.is_estimate)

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

    def _close(self, is_over: bool, wakes: bool) -> None:
        for level in self.levels:
            if is_over and self.terms.is_estimate:
                level.home.traffic.close_estimate(level.key, self.id)
            if wakes and level.home.lines:
                level.wake_line()
        if is_over:
            self.is_over = True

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
