"""An account as plain values that JSON can hold. It is part of the SQL stores' formats."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from .._model.charges import Rate, rate_for
from .account import Account, Host
from .algorithms import METERS
from .belief import Belief
from .fixed_window import FixedWindow
from .holds import Held, Holds
from .learner import Learner
from .meter import Meter
from .pacer import Pacer
from .sliding_window import WIDTH, SlidingWindow
from .tickets import Ticket
from .token_bucket import TokenBucket


class Archive(Host, ABC):
    """A host that keeps an account's bulky parts, its timers and long logs, apart from the rest."""

    @abstractmethod
    def dump_log(self, rate_id: str, log: list[int]) -> Any:
        """Put a sliding window's log away, and return what `load_log` will need."""

    @abstractmethod
    def load_log(self, rate_id: str, dumped: Any) -> list[int]:
        """Return a log, or what stands in for one."""


def encode(account: Account, archive: Archive) -> dict[str, Any]:
    """Return the account's state, leaving out what is not in use."""
    state: dict[str, Any] = {
        "meters": [
            [*_numbers(meter.rate), *_meter_fields(meter, archive)]
            for meter in account.meters.values()
        ]
    }
    if account.holds and account.holds.timers.count:
        all_held = account.holds.by_rate.values()
        state["held"] = [[*_numbers(held.rate), held.total, held.running] for held in all_held]
    if account.slots and account.slots.count:
        state["slots"] = True
    if account.pause:
        state["pause"] = account.pause
    if account.epoch:
        state["epoch"] = account.epoch
    if account.tickets and account.tickets.by_owner:
        state["tickets"] = [[by, _fields(each)] for by, each in account.tickets.by_owner.items()]
    if learner := account.learner:
        state["learner"] = _fields(learner) | {
            "flights": None,
            "pacer": _fields(learner.pacer),
            "beliefs": [_fields(belief) for belief in learner.beliefs],
        }
    return state


def decode(state: dict[str, Any], account: Account, archive: Archive) -> None:
    """Fill an empty account."""
    for rate_id, count, size, *fields in state["meters"]:
        account.meters[rate_id] = _meter(rate_for(rate_id, count, size), fields, archive)
    if "held" in state:
        account.holds = Holds(archive.timers("hold"))
        for rate_id, count, size, total, running in state["held"]:
            account.holds.by_rate[rate_id] = Held(rate_for(rate_id, count, size), total, running)
    if "slots" in state:
        account.slots = archive.timers("slot")
    if "pause" in state:
        since, ends = state["pause"]
        account.pause = (since, ends)
    account.epoch = state.get("epoch", 0)
    if "tickets" in state and account.tickets:
        account.tickets.by_owner = {by: Ticket(**fields) for by, fields in state["tickets"]}
    if fields := state.get("learner"):
        account.learner = learner = _restored(Learner, fields)
        learner.flights = archive.timers("flight")
        learner.pacer = _restored(Pacer, fields["pacer"])
        learner.beliefs = [_restored(Belief, each) for each in fields["beliefs"]]


def _numbers(rate: Rate) -> tuple[str, int, int]:
    return rate.id, rate.count, rate.size


def _meter_fields(meter: Meter, archive: Archive) -> tuple[Any, ...]:
    if isinstance(meter, SlidingWindow):
        if meter.head:
            del meter.log[: meter.head]
            meter.dropped, meter.head = meter.dropped + meter.head // WIDTH, 0
        log = archive.dump_log(meter.rate.id, meter.log)
        return meter.base, meter.total, meter.dropped, meter.lifted, log
    if isinstance(meter, FixedWindow):
        return meter.opened, meter.closes, meter.count
    assert isinstance(meter, TokenBucket)
    return meter.owed, meter.stamp, meter.marks


def _meter(rate: Rate, fields: list[Any], archive: Archive) -> Meter:
    meter = METERS[rate.algorithm](rate, 0)
    if isinstance(meter, SlidingWindow):
        meter.base, meter.total, meter.dropped, meter.lifted, log = fields
        meter.log = archive.load_log(rate.id, log)
    elif isinstance(meter, FixedWindow):
        meter.opened, meter.closes, meter.count = fields
    elif isinstance(meter, TokenBucket):
        meter.owed, meter.stamp, marks = fields
        meter.marks = tuple((at, low) for at, low in marks)
    return meter


def _fields(value: Any) -> dict[str, Any]:
    return {name: getattr(value, name) for name in value.__slots__}


def _restored(cls: Any, fields: dict[str, Any]) -> Any:
    value = cls.__new__(cls)
    for name in cls.__slots__:
        setattr(value, name, fields[name])
    return value
