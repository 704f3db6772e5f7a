import contextlib

import pytest

from scripted_server import ScriptedServer


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda script=(): stack.enter_context(ScriptedServer(script))
