"""The one decision on whether a refused call goes again, for the decorator and every client."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module

from .._model.events import log


def prepare_repeat(rewind: Callable[[], bool], method: str | None, outcome: object) -> bool:
    """Make a refused call ready to go again, if that is known to be safe. Say whether it is.

    `outcome` is its reply, and `method` that of its request if the caller knows it.
    """
    # By name, as with the reader of `learn=True`, since the layers import no edge.
    if not import_module("throttle.http").is_safe_to_repeat(outcome, method):
        return False
    if not (is_rewound := rewind()):
        log.info("a refused call is not repeated, since what it sent cannot be rewound")
    return is_rewound
