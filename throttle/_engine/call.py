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
from .._model.events import Event, log
from .._model.feedback import NOTHING_AMISS, Feedback
from .._model.operations import (
    PAID,
    Ending,
    Pause,
    Position,
    Rejection,
    Release,
    Released,
    Renew,
    Role,
)
from .._model.results import RateLimitExceeded
from .._system.locks import put_off_if_locked
from .._system.process import process, raise_if_from_signal
from .._system.sleepers import run_to_end
from ..stores.base import NEEDS_IO, Command, in_groups
from . import outcomes
from .admission import Admission, Asking
from .core import Core
from .slots import SlotUse, enclosing_slot, generator_around
from .wait import Wait, back_off

UNSEEN: Any = object()  # the outcome of a block, or of a call that was cut short

Rest = Coroutine[Any, Any, bool]  # what is left of an ending. It gives whether the call goes again.

_latest_held: ContextVar[ref[Call] | None] = ContextVar("throttle_held", default=None)


class CallState(Enum):
    """Where a call is in its life. docs/architecture.md lists the transitions."""

    WAITING = auto()
    ADMITTED = auto()  # It is admitted, but a limiter stacked below has yet to let its body start.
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
    _has_sent_later = False  # news that nobody waited for. Its end then waits, for that as well.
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
        if not core.is_simple or level.callers.queues or self.rejection or self.options.is_inner:
            return False
        if level.policy.max_in_flight and self.options.nests:
            level.slot = enclosing_slot(level.callers.used_by_tasks, level.key)
        if self.ask_at_once():
            return False
        self._enter()
        if core.listeners.all:
            self._tell_of(None, 0)
        return True

    async def wait_to_start(self, raises: bool = True) -> Rejection | None:
        """Get the call admitted, waiting if it may. Raise, or else return, why not."""
        levels, options, waited = self.levels, self.options, 0
        is_rejected = was_counted = self.rejection is not None  # by a shortcut
        for level in levels:
            if level.policy.max_in_flight and options.nests and not level.slot:
                level.slot = enclosing_slot(level.callers.used_by_tasks, level.key)
            is_rejected = is_rejected or (options.blocks and level.key in level.callers.queues)
        if not is_rejected:
            is_rejected = (
                await (self._ask_to_join() if options.blocks else self.pass_by()) is not None
            )
        if is_rejected and options.blocks:
            self._wait = wait = Wait(
                self, options.max_wait and max(0, options.max_wait - self._waited)
            )
            is_rejected = await wait.run() is not None
            self._wait = None
            if options.retries or levels[0].core.listeners.all:
                self._waited += (waited := wait.clock.now() - wait.began)
        if is_rejected:
            self.withdraw(levels)
        elif options.is_inner:
            await self._enter_below_others()
        else:
            self._enter()
        rejection = self.rejection if is_rejected else None
        if self.needs_io:
            for level in levels:
                settings = level.backend.settings
                settings.admitted += not is_rejected
                settings.rejected += is_rejected - was_counted
        if levels[0].core.listeners.all:
            self._tell_of(rejection, waited)
        if rejection and raises:
            raise exceeded(rejection, levels[0].key, levels[self.blamed].core.name)
        return rejection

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
        self._read_reply(outcome)
        self._report_now(ends=False, may_wait=True)

    def end(
        self, ending: Ending, outcome: object = UNSEEN, keeps_slot: bool = False
    ) -> Rest | None:
        """End an attempt, or all of it but its slot. The caller is to run what this returns."""
        options, levels = self.options, self.levels
        # A call that an inner limiter never let start has no request on its way to hold for.
        self.ending = Ending.RETURNED if self.state == CallState.ADMITTED else ending
        if options.actual_cost and ending == Ending.RETURNED:
            outcomes.read_cost(levels, options.actual_cost, outcome)
        if options.pause_on and outcome is not UNSEEN:
            self._pause = outcomes.read_pause(options.pause_on, outcome, levels[0].core.name)
        for level in levels:
            if level.clearance:
                self._read_reply(outcome)
                break
        is_refused = self._vendor_refusal or (self._pause and options.repeats_after_pause)
        goes_again = bool(is_refused and self._may_go_again(outcome))
        ends = goes_again or not (keeps_slot and any(level.slot for level in levels))
        commands = self._report(ends)
        return self._deliver(commands, ends, goes_again) if commands or goes_again else None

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
            Ending.RETURNED if self.state == CallState.ADMITTED else Ending.FAILED
        )
        if self.state == CallState.WAITING:
            self.withdraw(self.levels)
        for level in self.levels:
            if level.clearance and level.grant:
                level.note_reply(None, self.arrival)
        self._report_now(True, may_wait and self.state != CallState.WAITING)

    def _ask_to_join(self) -> Asking:
        position = Position(Role.JOINS if self.needs_io else Role.PASSES_BY, self.priority)
        return self.ask([position] * len(self.levels), self.options.is_patient)

    def _enter(self) -> None:
        """Take up what the levels have granted."""
        options = self.options
        for level in self.levels:
            acquire, grant = level.acquire, level.grant
            assert acquire and grant  # noqa: PT018
            if acquire.max_in_flight:
                tasks = level.callers.used_by_tasks
                level.slot = SlotUse(tasks, level.key, self.id, level.issuer)
            if level.slot and options.nests:
                level.slot.activate()
            if grant.learning:
                level.clearance = grant.learning
            if options.is_estimate:
                level.callers.open_estimate(level.key, self.id)
        self.state = CallState.ADMITTED if options.inner else CallState.STARTED
        if options.inner:
            _latest_held.set(ref(self))

    async def _enter_below_others(self) -> None:
        """Enter, and if the body now starts, have the limits stacked above count from now."""
        outer = (latest := _latest_held.get()) and latest()
        outer = self._outer = outer if outer and outer.options.inner is self.options else None
        self._enter()
        while self.state == CallState.STARTED and outer and outer.state == CallState.ADMITTED:
            outer.state, renew = CallState.STARTED, Renew(outer.id, outer.options.hold)
            commands = [Command(level.issuer, level.key, renew) for level in outer.levels]
            await outer._send(commands, self.is_async)
            outer = outer._outer

    def _read_reply(self, outcome: object) -> None:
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
        now, refusal = self.clock_owner().backend.wait_clock.now(), self._vendor_refusal
        if now >= self._told_until:  # A probe that went before its time uses up no retry.
            self._attempts += 1
            self._told_until = now + round(outcomes.wait_told_by(refusal) * SECOND)
        return self._attempts <= self.options.retries and self.prepare_repeat(outcome)

    def _report(self, ends: bool) -> Sequence[Command]:
        """Tell the stores how far the call has come. Return what has yet to go, by I/O."""
        options, later = self.options, []
        if self._pause:  # First, so that nobody gets the freed slot in between.
            own, pause, self._pause = self.levels[0], Pause(self._pause, options.pause_reason), 0
            if own.backend.execute_now(own.key, pause) is NEEDS_IO:
                later.append(Command(own.backend, own.key, pause))
            own.core.listeners.tell_of_pause(own.key, pause.length or 0)
            own.wake_queue()
        for level in self.levels:
            issuer, slot_id, answer = level.issuer, 0, None
            if ends and (slot := level.slot):
                holder, slot_id = slot.issuer or issuer, slot.give_up()
                # A call can outlive the one that it was nested in, whose slot may be elsewhere.
                if slot_id and (holder is not issuer or level.grant is None):
                    holder.send_later(
                        [Command(holder, level.key, Release(0, PAID, Ending.RETURNED, slot_id))]
                    )
                    level.wake_queue()
                    slot_id = 0
            if release := level.release(
                self.id, self.ending, slot_id, options.first_hold != 0 or self._has_sent_later
            ):
                answer = issuer.execute_now(level.key, release)
                if answer is NEEDS_IO:
                    later.append(Command(issuer, level.key, release))
                elif options.refundable and answer:
                    level.note_landing(answer.stamp)
            if ends and options.is_estimate and not later:
                level.callers.close_estimate(level.key, self.id)
            if level.callers.queues and answer is not NEEDS_IO and (release or options.is_estimate):
                level.wake_queue()
        if ends and not later:
            self.state = CallState.OVER
        return later

    def _report_now(self, ends: bool, may_wait: bool) -> None:
        """Do as `_report`, from code that cannot await."""
        commands = self._report(ends)
        if commands and may_wait and not self.is_async:
            run_to_end(self._deliver(commands, ends, False))
        elif commands:
            for group in in_groups(commands):
                group[0].backend.send_later(group)
            self._has_sent_later = True
            self._wake_queues()
            self._after_delivery(ends)

    async def _deliver(self, commands: Sequence[Command], ends: bool, goes_again: bool) -> bool:
        """Wait until the stores have `commands`. Then, if it `goes_again`, get it admitted anew."""
        if commands:
            await self._send(commands, self.is_async)
            self._after_delivery(ends)
        if not goes_again:
            return False
        refusal, self.rejection, self._vendor_refusal = self._vendor_refusal, None, None
        self.state, self.ending, self.id = CallState.WAITING, Ending.RUNNING, process.next_id()
        for level in self.levels:
            level.start_over()
        if not await self._back_off(refusal) or await self.wait_to_start(raises=False):
            self.abandon()
        return self.state != CallState.OVER

    async def _back_off(self, refusal: Feedback | None) -> bool:
        """Sleep for as long as a refused call is to. Say False if it cannot wait that long."""
        options, clock = self.options, self.clock_owner().backend.wait_clock
        learning = [level.learning for level in self.levels if level.learning]
        if refusal is None or not learning:
            return True
        delay, asked = (
            round(max(each.delay for each in learning) * SECOND),
            refusal.retry_after or 0,
        )
        if (
            options.max_wait is not None
            and self._waited + max(delay, asked * SECOND) > options.max_wait
        ):
            return False
        if (
            options.max_vendor_wait
            and self.waited_for_vendor + asked * SECOND > options.max_vendor_wait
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

    async def _send(self, commands: Sequence[Command], is_async: bool) -> None:
        for group in in_groups(commands):
            try:
                answers = await group[0].backend.execute(group, is_async, self._wake_queues)
            except Exception as error:
                raise_if_from_signal(error)
                log.error(
                    "limiter %r: settling a call failed", self.levels[0].core.name, exc_info=error
                )
                continue
            stamps = {
                command.backend: answer for command, answer in zip(group, answers, strict=True)
            }
            for level in self.levels:
                answer = stamps.get(level.issuer)
                level.note_landing(answer.stamp if isinstance(answer, Released) else answer)

    def _after_delivery(self, ends: bool) -> None:
        for level in self.levels:
            if ends and self.options.is_estimate:
                level.callers.close_estimate(level.key, self.id)
            if self.options.is_estimate or level.charges.learns:  # There is more news by now.
                level.wake_queue()
        if ends:
            self.state = CallState.OVER

    def _wake_queues(self) -> None:
        for level in self.levels:
            level.wake_queue()

    def _tell_of(self, rejection: Rejection | None, waited: int) -> None:
        own = self.levels[0]
        name = self.levels[self.blamed if rejection else 0].core.name
        if self.options.has_end and (not rejection):
            for level in self.levels:
                if (running := level.core.listeners.running) is not None:
                    # A WeakSet's callback is in Python, and so would swallow a signal's exception.
                    running.add(ref(self, running.discard))
        own.core.listeners.tell_of_decision(name, own.key, self.cost, rejection, waited)


def count_running(core: Core) -> int:
    """Count a limiter's calls in this process that have started since anyone has been listening."""
    running = core.listeners.running
    calls = (reference() for reference in running.copy()) if running else ()
    return sum(
        call is not None and call.state in (CallState.ADMITTED, CallState.STARTED) for call in calls
    )


def run_rest(rest: Rest | None) -> bool:
    """Run what is left of a sync call's ending. Say whether the call goes again."""
    return rest is not None and run_to_end(rest)


def exceeded(rejection: Rejection, key: Any, name: str | None) -> ThrottleError:
    """Return the error for a call that is refused."""
    details = {"key": key, "name": name, "rule": rejection.rule, "reason": rejection.reason}
    return RateLimitExceeded(rejection.retry_after, **details)
