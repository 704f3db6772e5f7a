"""The `throttle_time` fixture, which pytest finds through an entry point."""

from collections.abc import Iterator

import pytest

from .testing import _FrozenTime, frozen_time


@pytest.fixture
def throttle_time() -> Iterator[_FrozenTime]:
    """Run the test inside `throttle.testing.frozen_time()`."""
    with frozen_time() as clock:
        yield clock
