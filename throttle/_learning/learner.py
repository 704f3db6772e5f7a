"""The decision: from the evidence and the models, which gates a scope's calls must pass.

Calls start out limited only in risk. Quotas that replies show each get a model. A refusal that
none of those explains begins a *stop*, in which single probes go until one is accepted, and
teaches the model of the hidden limit. In the *calm* that follows, that model is stretched, in
case the limit has risen.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from .._model import causes
from .._model.allowance import UNLIMITED, Gate, Log
from .._model.feedback import MOST_QUOTAS
from .._model.operations import (
    ACCEPTED,
    DOUBTFUL,
    OWN_FAULT,
    REFUSED,
    REFUSED_ELSEWHERE,
    UNREAD,
    Departure,
    Reply,
)
from .._model.results import Learned
from .evidence import DELAY, JITTER, Heard, History
from .hidden import Lesson, Model, Pace, Refusals, Slots, choose, has_failed
from .phases import STRETCH, Calm, Stop
from .shown import ShownQuota

# Risk: a refusal comes back within a trip, so only calls younger than that are of unknown fate.
_LEAST_RISK = 2  # such calls
_ACCEPTED_PER_RISK = 8
_ACCEPTED_PER_RISK_AT_A_LIMIT = 24  # where a hidden one is known, and will refuse a crowd again
_SHOWN_PER_RISK = 8  # of the room that replies show, since a hidden limit may be tighter
_MOST_SHOWN_RISK = 30
_USUAL_TRIP = 0.1  # seconds. A reply that takes longer is taken to be work, unless it is a refusal.
_SLOW_CALL = 2  # times a refusal's latency. Quicker calls cannot be seen to fill slots.

# A call with no reply is given up on, since its process may have died.
_FIRST_PATIENCE = 30.0  # seconds
_PATIENCE = 10  # times the usual latency
_LEAST_PATIENCE = 2.0
_SMOOTHING = 10  # replies, over which that is averaged

_UNREADABLE = "no reply could be read: return the response, or raise an error that has it"

_RISEN = 3.0  # A model that has been stretched so many times is out of date,
_GONE = 100.0  # and by now the limit is taken to have gone.

# Doubtful refusals.
_OUTAGE = 3.0  # seconds of them. Servers that say 503 for "too fast" make room again sooner.
_OUTAGES_APART = 5  # times their length, or else they are a slow limit after all

# A setback is a stop at a pace that had been passing calls, and was not being stretched. Going
# slower ends those of a limit. It does not end those of chance, as where others take the room.
_PASSING = 3  # calls. With no more than that, the pace was plainly too fast.
_MOST_SETBACKS = 6  # Finding a limit seldom takes so many.
_CLEAN_CALM = 150  # calls with no refusal, which show that chance has no hand in them
_SHORT_CALM = _CLEAN_CALM / 2  # Rarer stops are what a well found limit gives too.


@dataclass(slots=True)
class Learner:
    """Tell it of each departure and each reply, and have calls pass its `gates`."""

    gates: list[Gate] = field(default_factory=list)
    flights: Gate = field(
        default_factory=lambda: Gate(causes.CONCURRENCY, log=Log(UNLIMITED, _FIRST_PATIENCE))
    )
    risk: Gate = field(
        default_factory=lambda: Gate(causes.CAUTION, log=Log(_LEAST_RISK, _USUAL_TRIP))
    )
    history: History = field(default_factory=History)
    quotas: list[ShownQuota] = field(default_factory=list)
    refusals: Refusals | None = None
    most_accepted: float = 0.0  # in flight together
    model: Model | None = None
    phase: Calm | Stop = field(default_factory=Calm)
    last_stop: Stop | None = None

    trusted: int = 0  # calls that have left since a refusal last came as a surprise
    latency: float = 0.0
    quickest: float = UNLIMITED
    accepted_at: float = -UNLIMITED
    refused_at: float = 0.0  # when the latest round of refusals was heard of
    suspected_at: float | None = None  # when a route was refused, if no call has passed since
    room: float = 0.0  # the least that the latest reply showed any quota to have left
    waits_differ: bool = False
    has_read_a_reply: bool = False
    asked: float = 0.0  # by the refusal that began the last stop
    setbacks: int = 0  # since the last clean calm
    outage_until: float = 0.0  # before which another outage would be too much of a coincidence

    def __post_init__(self) -> None:
        self._choose_gates()

    def depart(self, at: float, costs: Mapping[str, int], reports: bool) -> None:
        """Count a call that is leaving."""
        for gate in self.gates:
            if reports or gate.cause not in (causes.CONCURRENCY, causes.CAUTION):
                gate.spend(at, costs)
        self.history.add(at)
        self.trusted += 1

    def hear(self, reply: Reply, left: Departure, at: float, sent: Mapping[str, int]) -> None:
        """Take in what became of a call."""
        flights, risk, outcome = self.flights.log, self.risk.log, reply.outcome
        assert flights and risk  # noqa: PT018
        for log in (flights, risk):
            log.expire(at)
            log.give_back(left.at, 1)
        if outcome == UNREAD:
            self.trusted = max(0, self.trusted - 1)
            return
        self.has_read_a_reply |= not reply.is_unreadable
        is_refusal = outcome != ACCEPTED
        if is_refusal:
            self.history.remove(left.at)
            self.trusted = max(0, self.trusted - 1)
        if reply.departure and outcome in (ACCEPTED, REFUSED, DOUBTFUL):
            self._time(at - left.at, outcome)
        heard = Heard(
            at,
            left,
            reply.costs,
            is_refusal,
            reply.wait,
            self.history,
            flights,
            sent,
            self.quickest,
            None if reply.departure else reply.strangers,
        )
        is_explained = self._hear_of_quotas(reply, heard)
        if outcome == ACCEPTED:
            self.room = reply.room
            self._accepted(heard)
        elif outcome in (REFUSED, DOUBTFUL) and not is_explained:
            self._refused(heard, reply)
        else:
            self._not_counted(heard, reply)
        self._choose_gates()

    def resume(self, at: float) -> None:
        """Let the next probe go now."""
        if isinstance(self.phase, Stop) and self.phase.gate.bucket:
            self.phase.gate.bucket.opens = min(self.phase.gate.bucket.opens, at)

    def report(self, at: float) -> Learned | None:
        """Return what is believed, if anything has been heard."""
        model, quotas = self.model, tuple(each.report(at) for each in self.quotas)
        if not (self.quickest < UNLIMITED or model or quotas):
            return None
        found = [
            f"{each.remaining:g} of {each.limit or each.remaining:g} {each.unit} left, from replies"
            for each in quotas
        ] + ([f"{model}, from refusals"] if model else [])
        cap = int(model.count) if isinstance(model, Slots) else None
        rate = None if model is None or isinstance(model, Slots) else model.rate * self._stretch()
        nothing = "no limit seen" if self.has_read_a_reply else _UNREADABLE
        return Learned(quotas, rate, cap, "; ".join(found) or nothing)

    def due_after(self, calls: int, costs: Mapping[str, int], at: float) -> float | None:
        """Return about when the last of so many calls would leave, if any limit is known."""
        dues = [
            each.due_after(calls * costs.get(each.gate.unit, each.gate.usual), at)
            for each in self.quotas
        ]
        if isinstance(self.model, Slots):
            dues.append(at + max(0, calls - self.model.count) * self.latency / self.model.count)
        elif self.model:
            dues.append(self.model.due_after(calls, at))
        return max(dues, default=None)

    @property
    def _trip(self) -> float:
        """The seconds within which a refusal comes back."""
        assert self.risk.log
        return self.risk.log.span

    def _time(self, latency: float, outcome: int) -> None:
        flights, risk = self.flights.log, self.risk.log
        assert flights and risk  # noqa: PT018
        if latency < self.quickest:
            self.quickest = latency
            risk.span = min(latency, _USUAL_TRIP) + JITTER / 2
        if outcome == REFUSED:
            risk.span = min(latency, 2 * self.quickest) + JITTER
        if outcome == ACCEPTED:
            self.latency += (latency - self.latency) / (_SMOOTHING if self.latency else 1)
            patience = _PATIENCE * max(latency, self.latency)
            flights.span = max(_LEAST_PATIENCE, patience, flights.span * (1 - 1 / _SMOOTHING))

    def _hear_of_quotas(self, reply: Reply, heard: Heard) -> bool:
        """Say whether one of them explains a refusal."""
        is_explained, unmentioned, self.quotas = False, self.quotas, []
        for quota in reply.quotas:
            for known in unmentioned:
                if known.gate.name == quota.name and known.gate.unit == quota.unit:
                    unmentioned.remove(known)
                    break
            else:
                known = ShownQuota.first_shown(quota, quota.name, quota.unit)
            self.quotas.append(known)
            is_explained |= known.hear(quota, heard)
        if unmentioned:  # An error page says nothing of whether they still apply.
            left_at = -UNLIMITED if heard.is_refusal else heard.departure.at
            self.quotas += [
                each
                for each in unmentioned
                if left_at < each.reset_at and (heard.is_refusal or not each.is_overdrawn)
            ]
            del self.quotas[MOST_QUOTAS:]
        return is_explained

    def _accepted(self, heard: Heard) -> None:
        left = heard.departure
        if left.at >= self.refused_at:  # or it flew beside calls that were refused
            if isinstance(self.phase, Stop):
                self._recover(self.phase, left.at)
            if self.refusals and left.flying >= self.most_accepted:
                self.most_accepted = left.flying + 1
                if isinstance(self.model, Slots) and not Slots.explains(
                    self.refusals, self._at_server(left.flying)
                ):
                    self.model, self.refusals = (
                        Pace.of(left.flying / self.latency, 1, heard.at),
                        None,
                    )
        if self.model and not isinstance(self.model, Slots):
            self.model.hear(heard)
        if isinstance(calm := self.phase, Calm):
            calm.excuse()
            if self.model:
                calm.advance(self.model.horizon, left.at - self.accepted_at)
        if self.suspected_at is not None and left.at >= self.suspected_at:
            self.suspected_at = None
        self.accepted_at = max(self.accepted_at, left.at)

    def _not_counted(self, heard: Heard, reply: Reply) -> None:
        """Take in a call that was not sent, or whose refusal shows no hidden limit here."""
        if self.model and not isinstance(self.model, Slots):
            self.model.hear(heard)
        stop = self.last_stop
        if reply.outcome == OWN_FAULT and stop and stop.caller == reply.caller:
            self.model, self.refusals, self.phase = stop.model, stop.refusals, stop.calm
            self.last_stop = None
        elif reply.outcome == REFUSED_ELSEWHERE:
            self.suspected_at = heard.at

    def _refused(self, heard: Heard, reply: Reply) -> None:
        left, is_doubtful = heard.departure, reply.outcome == DOUBTFUL
        is_new_round = left.at >= self.refused_at
        if isinstance(self.phase, Stop) and is_new_round and self._has_probe_passed(self.phase):
            self._recover(self.phase, next(self.history.entries(self.refused_at))[0])
        if isinstance(stop := self.phase, Calm):
            if not is_new_round or (self._may_be_chance(is_doubtful) and self._is_stray(stop)):
                self._not_counted(heard, reply)
                if is_new_round and isinstance(self.model, Pace):
                    self.model.give_back()
                return
            stop = self.phase = self._begin_stop(stop, heard, reply)
        elif is_doubtful and not stop.is_doubtful:  # This vendor has a plainer way to say no.
            self._not_counted(heard, reply)
            return
        elif is_new_round:
            stop.earlier_rounds, stop.round_size = self.refusals, 0
        stop.is_doubtful &= is_doubtful
        stop.asked = max(stop.asked, heard.wait)
        stop.caller = reply.caller if reply.caller == stop.caller else 0
        was_spent_before = not self.history.count(-1)  # by others, so it shows nothing of our pace
        if was_spent_before or self._is_outage(stop, left.at):
            self.model, self.refusals = stop.model, stop.refusals
        else:
            self._learn(stop, heard)
        stop.round_size += 1
        if is_new_round:
            self.waits_differ |= bool(self.asked and heard.wait and heard.wait != self.asked)
            self.refused_at, self.asked = heard.at, heard.wait
            stop.plan_probe(heard, self.model, self.refusals, self._trip)
        if isinstance(self.model, Pace) and stop.gate.bucket:
            self.model.restart(max(stop.gate.bucket.opens, heard.at + heard.wait))

    def _is_outage(self, stop: Stop, until: float, is_unprovoked: bool = False) -> bool:
        """Say whether a stop is the server's trouble, and no sign of a limit."""
        if stop.is_doubtful and self.last_stop and not self.last_stop.is_doubtful:
            return True  # This vendor has a plainer way to say "too fast".
        is_suspect = is_unprovoked or until - stop.began > _OUTAGE
        return stop.is_doubtful and is_suspect and stop.began >= self.outage_until

    def _has_probe_passed(self, stop: Stop) -> bool:
        """Say whether a probe that has no reply yet is a slow call, and not a slow refusal."""
        is_slow = not stop.is_doubtful and (self.latency > DELAY or not self.latency)
        return self.history.count(self.refused_at) > (0 if is_slow else 2)

    def _begin_stop(self, calm: Calm, heard: Heard, reply: Reply) -> Stop:
        left, is_doubtful = heard.departure, reply.outcome == DOUBTFUL
        if self.refusals and self._stretch() > _RISEN:
            self.refusals = Refusals(longest_wait=self.refusals.longest_wait)
        return Stop(
            *(left.at, calm, self.refused_at, self.model, self.refusals, reply.caller, is_doubtful),
            is_unprovoked=left.at - self.accepted_at > _OUTAGE and not left.flying,
            is_penalty=heard.wait > _OUTAGE and heard.wait == self.asked and not self.waits_differ,
            gate=Gate(causes.CAUTION if is_doubtful else causes.BACKOFF),
        )

    def _learn(self, stop: Stop, heard: Heard) -> None:
        """Choose a model. Each refusal of a round does so afresh, as the counts become clear."""
        left, stretch = heard.departure, stop.calm.stretch
        is_measure = self.last_stop is not None and not stop.is_penalty
        refused_until = left.at + (max(0.0, heard.wait - 1) if is_measure else 0)
        in_flight = max(heard.flights.total(heard.at), left.flying - stop.round_size)
        # The first replies are the quickest calls', so the oldest in flight counts as well.
        oldest = heard.at - heard.flights.times[0] if heard.flights.times else 0.0
        if self.latency and max(self.latency, oldest) < _SLOW_CALL * self._trip:
            in_flight = 0
        if stop.earlier_rounds:
            self.refusals = stop.earlier_rounds.and_one(heard, refused_until, in_flight, 1)
        else:
            known = stop.refusals or Refusals()
            known = replace(known, failures=known.failures + has_failed(stop.model, heard))
            self.refusals = known.and_one(heard, refused_until, in_flight, stretch)
        self.most_accepted = max(in_flight, self.most_accepted * (self.refusals.rounds > 1))
        calls = self.history.count(stop.calm_began)
        crowd = self.history.count(left.at - 2 * JITTER)
        seconds = max(stop.began - stop.calm_began, JITTER)
        refused_for = refused_until - stop.began
        lesson = Lesson(
            heard, calls, seconds, stretch, refused_for, crowd, stop.asked, stop.is_penalty
        )
        self.model = choose(stop.model, self.refusals, self._at_server(self.most_accepted), lesson)
        if not stop.calm.is_stretched or type(self.model) is not type(stop.model):
            self.trusted = 0

    def _at_server(self, in_flight: float) -> float:
        """Return how many of the calls in flight are surely at the server, and not on the way."""
        return in_flight / (1 + 2 * self._trip / self.latency) if self.latency else in_flight

    def _may_be_chance(self, is_doubtful: bool) -> bool:
        """Say whether a refusal of this kind is, by itself, no sign of a limit."""
        return is_doubtful or self.setbacks >= _MOST_SETBACKS

    def _is_stray(self, calm: Calm) -> bool:
        """Say whether to overlook a refusal that may be chance."""
        stop = self.last_stop
        return calm.takes_for_chance(
            stop.calm if stop and self._may_be_chance(stop.is_doubtful) and self.model else None
        )

    def _recover(self, stop: Stop, at: float) -> None:
        lasted = self.refused_at - stop.began
        if self._is_outage(stop, self.refused_at, stop.is_unprovoked):
            self.model, self.refusals = stop.model, stop.refusals
            self.phase = Calm(stop.calm.progress)
            self.outage_until = at + _OUTAGES_APART * lasted
            self.trusted = self.history.count(-1)
            self.refused_at = at  # or the last backoff would count as time at the vendor's pace
        else:
            self.phase, self.last_stop = Calm(), stop
            if self.refusals:
                self.refusals.longest_wait = max(self.refusals.longest_wait, lasted, self.asked)
            self._count_setback(stop)

    def _count_setback(self, stop: Stop) -> None:
        """Start afresh if slowing down has been in vain, or each cut would lead to the next."""
        calls = self.history.count(stop.calm_began)
        was_usual_pace = isinstance(stop.model, Pace) and not stop.calm.is_stretched
        if calls >= _CLEAN_CALM and not stop.calm.strays:
            self.setbacks = 0
        elif was_usual_pace and _PASSING < calls < _SHORT_CALM and not stop.is_penalty:
            self.setbacks += 1
            if self.setbacks % _MOST_SETBACKS == 0:
                self.model = self.refusals = None

    def _stretch(self) -> float:
        return self.phase.stretch if isinstance(self.phase, Calm) else 1.0

    def _choose_gates(self) -> None:
        if self.model and self._stretch() > _GONE:
            self.model, self.refusals, self.phase = None, None, Calm()
        flights, risk, model = self.flights.log, self.risk.log, self.model
        assert flights and risk  # noqa: PT018
        gates = [self.flights, *[quota.gate for quota in self.quotas]]
        flights.size = UNLIMITED
        if isinstance(model, Slots):
            flights.size = math.floor(
                max(model.count * self._stretch(), model.count + (self._stretch() > 1 + STRETCH))
            )
        elif model:
            model.stretch(self._stretch())
            gates.append(model.gate)
        if isinstance(self.phase, Stop):
            gates.append(self.phase.gate)
        shown = 0 if model else min(self.room // _SHOWN_PER_RISK, _MOST_SHOWN_RISK)
        earned = self.trusted // (_ACCEPTED_PER_RISK_AT_A_LIMIT if model else _ACCEPTED_PER_RISK)
        risk.size = _LEAST_RISK + earned + shown
        if self.suspected_at is not None:
            risk.size = 1
        self.gates = [*gates, self.risk]
