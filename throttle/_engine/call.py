"""One call: admitted, corrected and finished."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Sequence
from contextvars import ContextVar
from enum import Enum, auto
from types import FrameType
from typing import Any
from weakref import ref

from .._model.checks import SECOND, Cost
from .._model.errors import ThrottleError
from .._model.events import Event
from .._model.feedback import NOTHING_AMISS, Feedback
from .._model.operations import (
    PAID,
    Ending,
    Finish,
    Pause,
    Refusal,
    Renew,
    Role,
    Standing,
)
from .._model.results import RateLimitExceeded
from .._system.locks import put_off_if_locked
from .._system.process import process
from .._system.sleepers import run_to_end
from ..stores.base import NEEDS_IO, Part, in_groups
from . import outcomes
from .admission import Admission, Asking
from .core import Core
from .listeners import log_failure
from .slots import SlotUse, enclosing_slot, generator_around
from .wait import Wait, back_off

UNSEEN: Any = object()  # the outcome of a block, or of a call that was cut short

Rest = Coroutine[Any, Any, bool]  # what is left of an ending. It gives whether the call goes again.

_latest_held: ContextVar[ref[Call] | None] = ContextVar("throttle_held", default=None)


class CallState(Enum):
    """Where a call is in its life. docs/architecture.md lists the transitions."""

    WAITING = auto()
    HELD = auto()  # It is admitted, but a limiter stacked below has yet to let its body start.
    STARTED = auto()
    OVER = auto()


class Call(Admission):
    """Follow `start` with `end`, and call `abandon` if anything at all is raised meanwhile.

    One interrupt can strike only one of the two, so whatever the call had is always given back.
    """

    state = CallState.WAITING
    ending = Ending.RUNNING  # as the stores are told it
    # Given a refusal, it makes the call ready to go again, or says that it must not.
    prepare_repeat: Callable[[object], bool] | None = None
    _vendor_refusal: Feedback | None = None
    _pause = _waited = _attempts = 0
    _told_until = 0  # the end of the wait that the vendor last asked of it
    _has_posted = False  # news that nobody waited for. Its end then waits, for that as well.
    _wait: Wait | None = None
    _outer: Call | None = None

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
        if level.policy.max_in_flight and self.terms.nests:
            level.slot = enclosing_slot(level.home.traffic.used_by_tasks, level.key)
        if self.ask_at_once():
            return False
        self._enter()
        if core.listeners.all:
            self._tell_of(None, 0)
        return True

    async def wait_to_start(self, raises: bool = True) -> Refusal | None:
        """Get the call admitted, waiting if it may. Raise, or else return, why not."""
        levels, terms, waited = self.levels, self.terms, 0
        is_refused = was_counted = self.refusal is not None  # by a shortcut
        for level in levels:
            if level.policy.max_in_flight and terms.nests and not level.slot:
                level.slot = enclosing_slot(level.home.traffic.used_by_tasks, level.key)
            is_refused = is_refused or (terms.blocks and level.key in level.home.lines)
        if not is_refused:
            is_refused = await (self._ask_to_join() if terms.blocks else self.pass_by()) is not None
        if is_refused and terms.blocks:
            self._wait = wait = Wait(self, terms.max_wait and max(0, terms.max_wait - self._waited))
            is_refused = await wait.run() is not None
            self._wait = None
            if terms.retries or levels[0].core.listeners.all:
                self._waited += (waited := wait.clock.now() - wait.began)
        if is_refused:
            self.withdraw(levels)
        elif terms.is_inner:
            await self._enter_below_others()
        else:
            self._enter()
        refusal = self.refusal if is_refused else None
        if self.needs_io:
            for level in levels:
                record = level.home.accounts.record
                record.admitted += not is_refused
                record.rejected += is_refused - was_counted
        if levels[0].core.listeners.all:
            self._tell_of(refusal, waited)
        if refusal and raises:
            raise exceeded(refusal, levels[0].key, levels[self.blamed].core.name)
        return refusal

    def set_active(self, is_active: bool) -> None:
        """Note that the call's code resumes, or has left a generator or stream to its reader."""
        for level in self.levels:
            if level.slot and is_active:
                level.slot.activate()
            elif level.slot:
                level.slot.suspend()

    def bind_to(self, frame: FrameType) -> None:
        """Note the frame that entered a block, which encloses others only while that runs."""
        for level in self.levels:
            if level.slot:
                level.slot.generator = generator_around(frame)

    def settle(self, actual_cost: Cost) -> None:
        """Correct the call's cost, without ending it."""
        outcomes.correct(self.levels, actual_cost)
        self._report_now(ends=False, may_wait=True)

    def observe(self, outcome: object) -> None:
        """Learn from a reply, without ending the call."""
        self._hear(outcome)
        self._report_now(ends=False, may_wait=True)

    def end(
        self, ending: Ending, outcome: object = UNSEEN, keeps_slot: bool = False
    ) -> Rest | None:
        """End an attempt, or all of it but its slot. The caller is to run what this returns."""
        terms, levels = self.terms, self.levels
        # A call that an inner limiter never let start has no request on its way to hold for.
        self.ending = Ending.RETURNED if self.state == CallState.HELD else ending
        if terms.actual_cost and ending == Ending.RETURNED:
            outcomes.read_cost(levels, terms, outcome)
        if terms.pause_on and outcome is not UNSEEN:
            self._pause = outcomes.read_pause(levels, terms, outcome)
        for level in levels:
            if level.clearance:
                self._hear(outcome)
                break
        is_refused = self._vendor_refusal or (self._pause and terms.repeats_after_pause)
        goes_again = bool(is_refused and self._may_go_again(outcome))
        ends = goes_again or not (keeps_slot and any(level.slot for level in levels))
        parts = self._report(ends)
        return self._deliver(parts, ends, goes_again) if parts or goes_again else None

    def leave(self, kind: type[BaseException] | None, outcome: object = UNSEEN) -> Rest | None:
        """End the call as a block ends: normally, or by an exception of `kind`. Return as `end`."""
        if self.state == CallState.OVER:
            return None
        if kind is None or (self.state != CallState.WAITING and issubclass(kind, Exception)):
            return self.end(Ending.RETURNED if kind is None else Ending.FAILED, outcome)
        # The collector may close a generator anywhere.
        self.abandon(may_wait=kind is not GeneratorExit)
        return None

    def abandon(self, may_wait: bool = False) -> None:
        """Give back whatever the call still has. Only a sync caller `may_wait` for the store."""
        if self.state == CallState.OVER:
            return
        for level in self.levels:
            if level.slot:  # At once, or this thread's next call could share it while it is freed.
                level.slot.is_active = False
        if put_off_if_locked(self.abandon):
            return
        if self._wait:
            self._wait.leave()
        self.ending = self.ending or (
            Ending.RETURNED if self.state == CallState.HELD else Ending.FAILED
        )
        if self.state == CallState.WAITING:
            self.withdraw(self.levels)
        for level in self.levels:
            if level.clearance and level.receipt:
                level.note_reply(None, self.arrival)
        self._report_now(True, may_wait and self.state != CallState.WAITING)

    def _ask_to_join(self) -> Asking:
        standing = Standing(Role.JOINS if self.needs_io else Role.PASSES_BY, self.priority)
        return self.ask([standing] * len(self.levels), self.terms.is_patient)

    def _enter(self) -> None:
        """Take up what the levels have granted."""
        terms = self.terms
        for level in self.levels:
            take, receipt = level.take, level.receipt
            assert take and receipt  # noqa: PT018
            if take.max_in_flight:
                tasks = level.home.traffic.used_by_tasks
                level.slot = SlotUse(tasks, level.key, self.id, level.issuer)
            if level.slot and terms.nests:
                level.slot.activate()
            if receipt.learning:
                level.clearance = receipt.learning
            if terms.is_estimate:
                level.home.traffic.open_estimate(level.key, self.id)
        self.state = CallState.HELD if terms.inner else CallState.STARTED
        if terms.inner:
            _latest_held.set(ref(self))

    async def _enter_below_others(self) -> None:
        """Enter, and if the body now starts, have the limits stacked above count from now."""
        outer = (latest := _latest_held.get()) and latest()
        outer = self._outer = outer if outer and outer.terms.inner is self.terms else None
        self._enter()
        while self.state == CallState.STARTED and outer and outer.state == CallState.HELD:
            outer.state, renew = CallState.STARTED, Renew(outer.id, outer.terms.hold)
            parts = [Part(level.issuer, level.key, renew) for level in outer.levels]
            await outer._send(parts, self.is_async)
            outer = outer._outer

    def _hear(self, outcome: object) -> None:
        """Note what a reply teaches each level that learns."""
        reader = feedback = self._vendor_refusal = None
        for level in self.levels:
            if not (learning := level.policy.learning) or level.charges.exempt:
                continue
            if outcome is UNSEEN:  # A block that observed nothing has gone well, unless it raised.
                feedback = NOTHING_AMISS if self.ending == Ending.RETURNED else None
            elif learning.reader is not reader:
                reader = learning.reader
                feedback = outcomes.read_feedback(reader, outcome, level.core.name)
            if feedback and feedback.refused:
                self._vendor_refusal = feedback
            level.note_reply(feedback, self.arrival)
        if refusal := self._vendor_refusal:
            own = self.levels[0]
            details = (own.core.name, own.key, self.cost, 0.0, refusal.retry_after)
            own.core.listeners.tell(Event("refused_by_server", *details))

    def _may_go_again(self, outcome: object) -> bool:
        if self.prepare_repeat is None or self.arrival < self.levels[0].core.cancelled_before:
            return False
        now, refusal = self.clock_owner().home.clock.now(), self._vendor_refusal
        if now >= self._told_until:  # A probe that went before its time uses up no retry.
            self._attempts += 1
            self._told_until = now + round(outcomes.wait_told_by(refusal) * SECOND)
        return self._attempts <= self.terms.retries and self.prepare_repeat(outcome)

    def _report(self, ends: bool) -> Sequence[Part]:
        """Tell the stores how far the call has come. Return what has yet to go, by I/O."""
        terms, later = self.terms, []
        if self._pause:  # First, so that nobody gets the freed slot in between.
            own, pause, self._pause = self.levels[0], Pause(self._pause, terms.pause_reason), 0
            if own.home.accounts.at_once(own.key, pause) is NEEDS_IO:
                later.append(Part(own.home.accounts, own.key, pause))
            own.core.listeners.tell_of_pause(own.key, pause.length or 0)
            own.wake_line()
        for level in self.levels:
            issuer, slot_id, answer = level.issuer, 0, None
            if ends and (slot := level.slot):
                holder, slot_id = slot.issuer or issuer, slot.give_up()
                # A call can outlive the one that it was nested in, whose slot may be elsewhere.
                if slot_id and (holder is not issuer or level.receipt is None):
                    holder.post(
                        [Part(holder, level.key, Finish(0, PAID, Ending.RETURNED, slot_id))]
                    )
                    level.wake_line()
                    slot_id = 0
            if finish := level.finish(
                self.id, self.ending, slot_id, terms.first_hold != 0 or self._has_posted
            ):
                answer = issuer.at_once(level.key, finish)
                if answer is NEEDS_IO:
                    later.append(Part(issuer, level.key, finish))
                elif terms.refundable and answer:
                    level.note_landing(answer[0])
            if ends and terms.is_estimate and not later:
                level.home.traffic.close_estimate(level.key, self.id)
            if level.home.lines and answer is not NEEDS_IO and (finish or terms.is_estimate):
                level.wake_line()
        if ends and not later:
            self.state = CallState.OVER
        return later

    def _report_now(self, ends: bool, may_wait: bool) -> None:
        """Do as `_report`, from code that cannot await."""
        parts = self._report(ends)
        if parts and may_wait and not self.is_async:
            run_to_end(self._deliver(parts, ends, False))
        elif parts:
            for group in in_groups(parts):
                group[0].accounts.post(group)
            self._has_posted = True
            self._wake_lines()
            self._after_delivery(ends)

    async def _deliver(self, parts: Sequence[Part], ends: bool, goes_again: bool) -> bool:
        """Wait until the stores have `parts`. Then, if it `goes_again`, get it admitted anew."""
        if parts:
            await self._send(parts, self.is_async)
            self._after_delivery(ends)
        if not goes_again:
            return False
        refusal, self.refusal, self._vendor_refusal = self._vendor_refusal, None, None
        self.state, self.ending, self.id = CallState.WAITING, Ending.RUNNING, process.next_id()
        for level in self.levels:
            level.start_over()
        if not await self._back_off(refusal) or await self.wait_to_start(raises=False):
            self.abandon()
        return self.state != CallState.OVER

    async def _back_off(self, refusal: Feedback | None) -> bool:
        """Sleep for as long as a refused call is to. Say False if it cannot wait that long."""
        terms, clock = self.terms, self.clock_owner().home.clock
        learning = [level.learning for level in self.levels if level.learning]
        if refusal is None or not learning:
            return True
        delay, asked = (
            round(max(each.delay for each in learning) * SECOND),
            refusal.retry_after or 0,
        )
        if (
            terms.max_wait is not None
            and self._waited + max(delay, asked * SECOND) > terms.max_wait
        ):
            return False
        if (
            terms.max_vendor_wait
            and self.waited_for_vendor + asked * SECOND > terms.max_vendor_wait
        ):
            return False
        if not all(each.keeps_place for each in learning):
            self.order = process.next_id()  # so that the next probe is a call not yet refused
        if delay:
            began = clock.now()
            await back_off(self, delay)
            self._waited += (slept := min(clock.now() - began, delay))
            self.waited_for_vendor += slept if asked else 0
        return self.arrival >= self.levels[0].core.cancelled_before

    async def _send(self, parts: Sequence[Part], is_async: bool) -> None:
        for group in in_groups(parts):
            try:
                answers = await group[0].accounts.run(group, is_async, self._wake_lines)
            except Exception as error:
                log_failure(self.levels[0].core.name, "settling a call", error)
                continue
            stamps = {part.accounts: answer for part, answer in zip(group, answers, strict=True)}
            for level in self.levels:
                answer = stamps.get(level.issuer)
                level.note_landing(answer[0] if isinstance(answer, Sequence) else answer)

    def _after_delivery(self, ends: bool) -> None:
        for level in self.levels:
            if ends and self.terms.is_estimate:
                level.home.traffic.close_estimate(level.key, self.id)
            if self.terms.is_estimate or level.charges.learns:  # There is more news by now.
                level.wake_line()
        if ends:
            self.state = CallState.OVER

    def _wake_lines(self) -> None:
        for level in self.levels:
            level.wake_line()

    def _tell_of(self, refusal: Refusal | None, waited: int) -> None:
        own = self.levels[0]
        name = self.levels[self.blamed if refusal else 0].core.name
        if self.terms.has_end and (not refusal):
            for level in self.levels:
                if (running := level.core.listeners.running) is not None:
                    # A WeakSet's callback is in Python, and so would swallow a signal's exception.
                    running.add(ref(self, running.discard))
        own.core.listeners.tell_of_decision(name, own.key, self.cost, refusal, waited)


def count_running(core: Core) -> int:
    """Count a limiter's calls in this process that have started since anyone has been listening."""
    running = core.listeners.running
    calls = (reference() for reference in running.copy()) if running else ()
    return sum(
        call is not None and call.state in (CallState.HELD, CallState.STARTED) for call in calls
    )


def run_rest(rest: Rest | None) -> bool:
    """Run what is left of a sync call's ending. Say whether the call goes again."""
    return rest is not None and run_to_end(rest)


def exceeded(refusal: Refusal, key: Any, name: str | None) -> ThrottleError:
    """Return the error for a call that is refused."""
    details = {"key": key, "name": name, "rule": refusal.rule, "reason": refusal.reason}
    return RateLimitExceeded(refusal.retry_after, **details)
