"""What a child inherits, and what a worker is told."""

import os

import pytest

from support import in_forked_child, in_thread, passes, run_python, wait_until
from throttle import RateLimiter, rate_limited

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")


def test_cancel_waiting_in_the_parent_cancels_nobody_in_a_child():
    limiter = RateLimiter(1, 0.01)
    limiter.cancel_waiting()
    children = [in_forked_child(lambda: passes(limiter) and passes(limiter)) for _ in range(12)]
    assert [succeeded() for succeeded in children] == [True] * 12


def test_the_hold_of_a_stacked_call_that_waits_in_the_parent_ends_in_a_child():
    outer, inner = RateLimiter(1, 0.05), RateLimiter(1, 60)
    call = rate_limited(limiter=outer)(rate_limited(limiter=inner, mode="block")(lambda: True))
    inner.request()
    waiting = in_thread(call)
    wait_until(lambda: inner.status().waiting)
    assert in_forked_child(lambda: passes(outer, max_wait=2))()
    inner.reset_all()
    assert waiting.result()


def test_a_first_call_imports_nothing_since_a_fork_would_keep_the_imports_lock(store, name):
    script = """
        import sys
        from types import SimpleNamespace
        from throttle import rate_limited

        headers = {"Retry-After": "0.01"}
        replies = [SimpleNamespace(status_code=status, headers=headers) for status in (200, 429)]

        @rate_limited(
            rules_of=lambda key: "9/s", learn=True, mode="block", retries=1, route="url", hold=1,
            max_in_flight=1, key="url", name=sys.argv[1], store=sys.argv[2],
        )
        def get(url):
            return replies.pop()

        before = {*sys.modules}
        get("http://a.test/b")
        print(sorted({*sys.modules} - before))
    """
    assert run_python(script, name, store) == "[]\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_is_told_once_that_its_quota_is_its_own(tmp_path, method):
    (tmp_path / "job.py").write_text("""
import logging, multiprocessing, sys
from throttle import rate_limited

logging.basicConfig(stream=sys.stdout, format="%(message)s")
told = rate_limited(9, 1, name="told")(lambda: 0)
meant = rate_limited(9, 1, store="memory://")(lambda: 0)

def work():
    told(), told(), meant()
""")
    script = """
        import job, multiprocessing, sys
        job.work()
        worker = multiprocessing.get_context(sys.argv[1]).Process(target=job.work)
        worker.start()
        worker.join()
    """
    (line,) = run_python(script, method, cwd=tmp_path).splitlines()
    assert line.startswith("limiter 'told' counts in memory, so each worker process has its own")
