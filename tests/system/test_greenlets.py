import pytest

from support import run_python

GREENLETS = """
    import sys, time, warnings
    warnings.simplefilter("ignore")  # eventlet says that it is deprecated
    library, order, store, name = sys.argv[1:]

    def patch():
        if library == "gevent":
            from gevent import monkey
            monkey.patch_all()
        else:
            import eventlet
            eventlet.monkey_patch()

    if order == "patch first":
        patch()
    from throttle import rate_limited
    running, peaks = [], []

    @rate_limited(4, 0.05, max_in_flight=1, mode="block", name=name, store=store)
    def call():
        running.append(1)
        time.sleep(0.005)
        peaks.append(len(running))
        running.pop()

    if order == "import first":
        patch()
    spawn = sys.modules[library].spawn
    for each in [spawn(call) for _ in range(10)]:
        each.get() if library == "gevent" else each.wait()
    print(len(peaks), max(peaks))
"""


@pytest.mark.parametrize("order", ["patch first", "import first"])
@pytest.mark.parametrize("library", ["gevent", "eventlet"])
def test_greenlets_take_turns_whenever_the_patch_comes(library, order, store, name):
    assert run_python(GREENLETS, library, order, store, name, timeout=60) == "10 1\n"
