"""The `throttle_time` fixture, which pytest finds through an entry point.

It is installed as the top-level module `_throttle_pytest`, and imports the package only when the
fixture is used. So pytest still starts in a project that has a `throttle.py` of its own.
"""

from collections.abc import Iterator

import pytest


@pytest.fixture
def throttle_time() -> Iterator[object]:
    """Run the test inside `throttle.testing.frozen_time()`."""
    from throttle.testing import frozen_time

    with frozen_time() as clock:
        yield clock
