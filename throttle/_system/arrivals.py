"""Keeping tasks in order of arrival, across a wait that those who come later would not need."""

from __future__ import annotations

import math
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from .sleepers import Sleeper, new_sleeper, nudge_all, running_loop


@dataclass(slots=True)
class _Tasks:
    """Those of one event loop. All that are `behind` go together, once none is `ahead`."""

    ahead: set[Sleeper]
    behind: dict[Sleeper, None] = field(default_factory=dict)  # in order of arrival


class ArrivalOrder:
    """A wait can be over before a task's loop resumes it. Newcomers must then go behind it."""

    def __init__(self) -> None:
        self._by_loop: dict[object, _Tasks] = {}

    def has_waiters(self) -> bool:
        """Say whether a task of the running loop has yet to resume."""
        return bool(self._by_loop) and running_loop() in self._by_loop

    async def run(self, wait: Callable[[Sleeper], Coroutine[Any, Any, None]]) -> None:
        """Await `wait`, which may be nudged early, and then the tasks that came before."""
        sleeper = new_sleeper(is_async=True)
        tasks = self._by_loop.setdefault(sleeper.loop, _Tasks({sleeper}))
        try:
            if sleeper not in tasks.ahead:
                tasks.behind[sleeper] = None
            await wait(sleeper)
            while sleeper not in tasks.ahead:
                await sleeper.sleep(math.inf)
        finally:
            tasks.ahead.discard(sleeper)
            tasks.behind.pop(sleeper, None)
            if not (tasks.ahead or tasks.behind):
                del self._by_loop[sleeper.loop]
            elif not tasks.ahead:
                due, tasks.ahead, tasks.behind = tasks.behind, set(tasks.behind), {}
                nudge_all(due)
