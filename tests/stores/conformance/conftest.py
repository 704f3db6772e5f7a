"""What every store must do, through the sync and the async methods alike."""

import asyncio
import re
import sys
from contextlib import contextmanager

import pytest


class ThroughAsync:
    """A limiter whose sync methods run the async ones."""

    def __init__(self, limiter, runner):
        self.limiter, self._run = limiter, runner.run

    def __getattr__(self, name):
        if name not in ("request", "status", "pause"):
            return getattr(self.limiter, name)
        method = getattr(self.limiter, f"{name}_async")
        return lambda *args, **options: self._run(method(*args, **options))

    @contextmanager
    def permit(self, *args, **options):
        permit = self._run(self.limiter.permit(*args, **options).__aenter__())
        try:
            yield permit
        finally:
            self._run(permit.__aexit__(*sys.exc_info()))


@pytest.fixture(params=["sync", "async"])
def make(request, make):
    if request.param == "sync":
        yield make
        return
    with asyncio.Runner() as runner:

        def through_async(*rule, within=None, **options):
            parent, *key = within if isinstance(within, tuple) else (within,)
            parent = parent and parent.limiter
            return ThroughAsync(
                make(*rule, within=(parent, *key) if key else parent, **options), runner
            )

        yield through_async


def pytest_collection_modifyitems(items):
    """The async methods differ only in how they wait, so memory and one store will do for them."""
    items[:] = [item for item in items if not _is_redundant(item)]


def _is_redundant(item):
    return item.path.parent.name == "conformance" and re.search(
        r"\[async-(sqlite|postgres)", item.name
    )
