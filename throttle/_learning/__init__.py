"""Finding a vendor's limits from its replies: TCP's slow start, with a credit window.

Two rules bound the harm that a wrong guess can do:

- A refusal holds back only the calls that it is about (`features`, `directory`).
- A guess is obeyed only for as long as its predictions have earned (`inferred`).

A `learner` has four independent parts, of which the strictest wins: the slow start, `reported`
quotas, the `backoff` and the `inferred` limit. What they allow is a list of `limits`, which is all
that a store enforces. The rest of the package sees only `calls`, from the engine, and `scopes`,
from an account. Times are seconds, and nothing here does I/O, takes a lock or reads a clock.
"""
