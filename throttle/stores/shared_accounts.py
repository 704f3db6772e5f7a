"""One limiter's accounts on a shared store, and what stands in for them while it is down."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from .._model.charges import Charges
from .._model.checks import SECOND
from .._model.errors import LimiterRuleInvalidError, StoreUnavailable
from .._model.events import log
from .._model.keys import digest_of
from .._model.operations import (
    PAID,
    UNTIL_RENEWED,
    Acquire,
    Grant,
    Pause,
    Rejection,
    Release,
    Renew,
    Reset,
    Result,
)
from .._system.clock import ClockLike, reader_of, real_seconds, wait_clock_of
from .._system.sleepers import Sleeper, run_to_end
from .base import Backend, Command, OnceSent, OnFailure, OnStoreError
from .batcher import Batcher
from .connection import Connection
from .memory.accounts import MemoryBackend, Unlimited, apply_in_memory
from .requests import Address, Request
from .shared_settings import SharedSettings, settings_id
from .upkeep import warn_of_lost_lease

_LATEST_TIME = 5 * 10**15  # so that a time plus the longest wait is exact in a double
_MOST_ADDRESSES = 256
_FALLBACK_RECHECK = SECOND // 4  # The store may be back by then.


class SharedBackend(Backend):
    """Sends operations through the connection, and follows `on_store_error` when they fail."""

    needs_io = True

    def __init__(
        self,
        connection: Connection,
        name: str,
        clock: ClockLike | None,
        default_clock: ClockLike | None,
        mode: OnStoreError,
        on_failure: OnFailure,
    ) -> None:
        self.clock = default_clock if clock is None else clock
        self.wait_clock = wait_clock_of(self.clock)
        self.identity = connection, name
        self._connection = connection
        self._name = name
        self._read_clock = None if clock is None else _bounded_reader_of(clock)
        self._mode = mode
        self._on_failure = on_failure
        self._fallback = MemoryBackend(clock) if mode == "local" else Unlimited(None)
        address = Address(settings_id(connection, name), name, self._read_clock)
        settings = SharedSettings(connection, address, self.wait_clock)
        self.settings = self._shared_settings = connection.settings_by_name.setdefault(
            (name, id(clock)), settings
        )
        self._addresses: dict[Hashable, Address] = {}
        self._down: dict[Batcher, object] = {}  # as far as this limiter has logged

    def try_acquire(self, key: Hashable, charges: Charges, explain: bool = True) -> Result:
        if real_seconds() >= self._shared_settings.current_until:
            return None
        address, acquire = self._address_of(key), Acquire(charges)
        request, batcher = Request(((address, acquire),)), self._connection.batcher_for(address.id)
        if batcher.outage or self._down or not batcher.send_alone(request):
            answers = run_to_end(self.execute((Command(self, key, acquire),), False))
        elif request.error:
            answers = self._after_failure((Command(self, key, acquire),), request, batcher)
        else:
            answers = request.answers
        if type(answers[0]) is Rejection:
            self._shared_settings.rejected += 1
        else:
            self._shared_settings.admitted += 1
        return answers[0]  # type: ignore[no-any-return]

    async def execute(
        self, commands: Sequence[Any], is_async: bool, once_sent: OnceSent = None
    ) -> Sequence[Any]:
        request, batcher, slots_held = self._write(commands)
        if (outage := batcher.outage) and _have_fallbacks(commands) and not batcher.may_try():
            for backend, key, _ in commands:
                if batcher not in backend._down:
                    backend._note_failure(key, batcher, self._connection.as_raised(outage))
            if request.must_arrive:
                batcher.send_later(request)
            return self._fall_back(commands, request, once_sent)
        await batcher.deliver(request, is_async, once_sent)
        if request.error:
            return self._after_failure(commands, request, batcher)
        for (backend, _, _), (address, operation), answer in zip(
            commands, request.parts, request.answers, strict=True
        ):
            if backend._down and backend._down.pop(batcher, None):
                log.warning("limiter %r: its store is back", address.name)
            if type(operation) is Acquire and operation.call_id and type(answer) is Grant:
                if operation.max_in_flight:
                    self._connection.leases.keep(address, operation.call_id, is_hold=False)
                if operation.hold == UNTIL_RENEWED:
                    self._connection.leases.keep(address, operation.call_id, is_hold=True)
            elif address in slots_held and not answer.had_slot:
                warn_of_lost_lease(address.name)
        return request.answers

    def send_later(self, commands: Sequence[Command[Any]]) -> None:
        request, batcher, _ = self._write(commands)
        batcher.send_later(request)

    def reset_all(self) -> None:
        self._fallback.reset_all()
        connection, batcher = self._connection, self._connection.batcher_for(b"")
        if self._mode != "raise" and not batcher.may_try():
            return
        try:
            batcher.flush()  # An account may be about to come into being.
            ids = (
                connection.driver.id_of(self._name, each)
                for each in connection.digests_under(self._name)[0]
            )
            connection.run_all(
                [(Address(id_, self._name, self._read_clock), Reset()) for id_ in ids]
            )
        except StoreUnavailable as error:
            self._note_failure(None, batcher, error)
            if self._mode == "raise":
                raise

    def group_of(self, key: Hashable) -> Hashable:
        return self._connection.driver.group_of(self._address_of(key).id)

    def fate_of(self, key: Hashable) -> Hashable:
        return self.group_of(key) if self._mode == "raise" else None

    def issuer_of(self, grant: Grant) -> Backend:
        return self._fallback if grant.from_fallback else self

    def watch(self, key: Hashable, sleeper: Sleeper, closely: bool = False) -> None:
        self._connection.watcher.watch(
            self._address_of(key).id, sleeper, closely, self._shared_settings
        )

    def unwatch(self, key: Hashable, sleeper: Sleeper) -> None:
        self._connection.watcher.unwatch(self._address_of(key).id, sleeper)

    def _address_of(self, key: Hashable) -> Address:
        # A call needs its address several times, and a key tends to come again.
        address = self._addresses.get(key) if key is None or type(key) is str else None
        if address is None:
            account_id = self._connection.driver.id_of(self._name, digest_of(key))
            address = Address(account_id, self._name, self._read_clock)
            if len(self._addresses) >= _MOST_ADDRESSES:
                self._addresses = {}
            self._addresses[key] = address
        return address

    def _write(self, commands: Sequence[Any]) -> tuple[Request, Batcher, list[Address]]:
        """Return the request, its batcher, and where it frees a slot that is thought to be held."""
        addressed, slots_held, leases = [], [], self._connection.leases
        for backend, key, operation in commands:
            address = backend._address_of(key)
            addressed.append((address, operation))
            if type(operation) is Acquire:
                continue
            if isinstance(operation, (Release, Renew)):
                leases.drop(address, operation.call_id, is_hold=True)
                if isinstance(operation, Release) and leases.drop(
                    address, operation.slot_id, False
                ):
                    slots_held.append(address)
            elif isinstance(operation, (Pause, Reset)):
                backend._fallback.execute_now(key, operation)  # so that it holds in an outage too
        return Request(addressed), self._connection.batcher_for(addressed[0][0].id), slots_held

    def _after_failure(
        self, commands: Sequence[Any], request: Request, batcher: Batcher
    ) -> Sequence[Any]:
        assert request.error
        error = self._connection.as_raised(request.error)
        if not isinstance(error, StoreUnavailable):
            raise error
        for backend, key, _ in commands:
            backend._note_failure(key, batcher, error)
        if not _have_fallbacks(commands):
            raise error
        return self._fall_back(commands, request, None)

    def _fall_back(
        self, commands: Sequence[Any], request: Request, once_sent: OnceSent
    ) -> Sequence[Any]:
        if once_sent:
            once_sent()
        if isinstance(commands[0].operation, (Release, Renew, Pause, Reset)):
            return request.answers_to_a_repeat()
        answers = apply_in_memory(
            [Command(backend._fallback, *rest) for backend, *rest in commands]
        )
        return [_from_fallback(answer) for answer in answers]

    def _note_failure(self, key: Hashable, batcher: Batcher, error: Exception) -> None:
        mine = object()
        if self._down.setdefault(batcher, mine) is mine:
            name, mode = self._name, self._mode
            log.warning("limiter %r: following on_store_error=%r, as %s", name, mode, error)
        self._on_failure(key)


def _have_fallbacks(commands: Sequence[Any]) -> bool:
    return all(backend._mode != "raise" for backend, _, _ in commands)


def _from_fallback(answer: Any) -> Any:
    if isinstance(answer, Rejection):
        answer.recheck = _FALLBACK_RECHECK
    if isinstance(answer, Grant) and answer is not PAID:
        return Grant(answer.payers, answer.stamp, answer.epoch, answer.learning, True)
    return answer


def _bounded_reader_of(clock: ClockLike) -> Callable[[], int]:
    read = reader_of(clock)

    def checked() -> int:
        if abs(now := read()) > _LATEST_TIME:
            raise LimiterRuleInvalidError(
                f"the clock says {now / SECOND}: on a shared store, use a clock that gives "
                f"seconds, within {_LATEST_TIME // SECOND:,} of 0"
            )
        return now

    return checked
