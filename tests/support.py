"""Helpers that several test files use."""

import asyncio
import contextlib
import os
import random
import subprocess
import sys
import textwrap
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import throttle
from throttle.stores import PostgresStore, RedisStore, SQLiteStore

ROOT = Path(__file__).parent.parent
PACKAGE = os.path.dirname(throttle.__file__)
ALGORITHMS = ["sliding_window", "token_bucket", "fixed_window"]

every_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)
both_windows = pytest.mark.parametrize("algorithm", ["sliding_window", "fixed_window"])


def real_time(_read=time.monotonic):
    """freezegun does not patch default arguments."""
    return _read()


def wait_until(condition, timeout=10):
    deadline = real_time() + timeout
    while not condition():
        assert real_time() < deadline, "the condition never came true"
        time.sleep(0.002)


async def until(condition, timeout=10):
    deadline = real_time() + timeout
    while not condition():
        assert real_time() < deadline, "the condition never came true"
        await asyncio.sleep(0.001)


def in_thread(function, *args, **kwargs):
    """Start `function` in a thread of its own, and return its future."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *args, **kwargs)
    pool.shutdown(wait=False)
    return future


@contextlib.contextmanager
def stumbling_threads(share=0.01):
    """Have new threads stop for a moment here and there in the package, as on a busy machine."""
    chance = random.Random(0)

    def stumble(frame, event, _):
        if threading.getprofile() is not stumble:  # This thread has outlived the block.
            sys.setprofile(None)
        elif event == "call" and chance.random() < share and PACKAGE in frame.f_code.co_filename:
            time.sleep(chance.uniform(0, 0.004))

    threading.setprofile(stumble)
    try:
        yield
    finally:
        threading.setprofile(None)


def store_at(url, **options):
    """Return the store that a URL names, with options."""
    if url.startswith("sqlite"):
        return SQLiteStore(url.removeprefix("sqlite:///"), **options)
    return (PostgresStore if url.startswith("postgres") else RedisStore)(url, **options)


def passes(limiter, key=None, **options):
    """Wait in line for a permit, and give it back at once."""
    with limiter.permit(key, **options):
        return True


async def passes_async(limiter, key=None, **options):
    async with limiter.permit(key, **options):
        return True


def fullest_window(times, window):
    """Return the most of `times` that fall in any one window."""
    times, start, most = sorted(times), 0, 0
    for end, moment in enumerate(times):
        while times[start] <= moment - window:
            start += 1
        most = max(most, end - start + 1)
    return most


def start_python(code, *args, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **pipes, **options)


def run(*command, **options):
    """Run a program that must succeed, and return what it printed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_python(code, *args, **options):
    return run(sys.executable, "-W", "error", "-c", textwrap.dedent(code), *args, **options)


def in_forked_child(function):
    """Start `function` in a forked child. Return a function that says whether it gave True."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        child = os.fork()
    if child == 0:
        succeeded = False
        try:
            succeeded = function() is True
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0 if succeeded else 1)
    return lambda: os.waitpid(child, 0)[1] == 0


class ManualClock:
    """A clock that waits do not move."""

    def __init__(self):
        self.seconds = 0

    def now(self):
        return self.seconds


class Boom(Exception):
    """An error of the caller's own."""


@contextlib.contextmanager
def processes(code, *argument_lists):
    """Run a program for each list of arguments. Each prints a line, and then waits for one."""
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(start_python(code, *each)) for each in argument_lists]
        for each in started:
            stack.callback(each.kill)
        assert [each.stdout.readline() for each in started] == ["ready\n"] * len(started)
        for each in started:
            print(file=each.stdin, flush=True)
        yield started


def play(limiter, clock, timeline):
    """Each row is a time, a key, and the wait that each request is told (0 if allowed)."""
    for moment, key, waits in timeline:
        clock.advance(moment - clock.now())
        decisions = [limiter.request(key) for _ in waits]
        assert [0 if each else each.retry_after for each in decisions] == waits, (moment, key)


def remaining(limiter, key=None, **options):
    return [rule.remaining for rule in limiter.status(key, **options).rules]
