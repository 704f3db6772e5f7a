"""The files in docs/frameworks.md, run by the real frameworks."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx
import pytest

from servers import free_port, running
from support import ROOT, fullest_window, run, run_python

GUNICORN = [sys.executable, "-m", "gunicorn", "--workers", "2", "--graceful-timeout", "1"]


@pytest.fixture
def project(tmp_path, own_redis):
    """Return the options with which to run a program in a folder that has the recipes."""
    page = (ROOT / "docs" / "frameworks.md").read_text("utf-8")
    for name, code in re.findall(r'```python title="(.*?)"\n(.*?)```', page, re.DOTALL):
        (tmp_path / name).write_text(code)
    urls = dict.fromkeys(["LIMITS_URL", "BROKER_URL"], own_redis.url)
    return {"cwd": tmp_path, "env": os.environ | urls | {"HOME": str(tmp_path)}}


def test_django(project):
    script = """
        import django
        from django.conf import settings
        from django.test import Client

        middleware = ["views.TooManyRequests"]
        settings.configure(ROOT_URLCONF="views", MIDDLEWARE=middleware, ALLOWED_HOSTS=["*"])
        django.setup()
        for path, address in zip(["/search", "/report", "/report", "/report"], "aaab"):
            reply = Client().get(path, REMOTE_ADDR=address)
            print(reply.status_code, reply.get("Retry-After"))
    """
    assert run_python(script, **project) == "200 None\n200 None\n429 60\n200 None\n"


def test_fastapi(project):
    port = free_port()
    with running([sys.executable, "-m", "uvicorn", "--port", port, "service:app"], port, **project):
        url = f"http://127.0.0.1:{port}/search"
        replies = [httpx.get(url, headers={"X-API-Key": key}) for key in "aaab"]
    assert [reply.status_code for reply in replies] == [200, 200, 429, 200]
    assert 50 <= int(replies[2].headers["Retry-After"]) <= 60


@pytest.mark.slow
def test_celery_runs_each_task_once(project, tmp_path):
    worker = ["-A", "tasks", "worker", "-c", "4", "-l", "info", "-f", "log", "--without-mingle"]
    script = "from tasks import *; print(*[r.get(60) for r in [*map(send_mail.delay, range(60))]])"
    with subprocess.Popen([sys.executable, "-m", "celery", *worker], **project) as process:
        try:
            times = [*map(float, run(sys.executable, "-c", script, **project).split())]
        finally:
            process.terminate()
    assert (len(times), fullest_window(times, 1) <= 20) == (60, True)
    assert (tmp_path / "log").read_text().count("] received") == 60


@pytest.mark.slow
def test_gunicorn_with_gevent_and_preload(project):
    port = free_port()
    command = [*GUNICORN, "-k", "gevent", "--preload", "-b", f"127.0.0.1:{port}", "wsgi:app"]
    with (
        running(command, port, **project),
        httpx.Client(timeout=30) as client,
        ThreadPoolExecutor(20) as pool,
    ):
        replies = pool.map(client.get, [f"http://127.0.0.1:{port}"] * 20)
        spans = sorted([*map(float, reply.text.split())] for reply in replies)
    assert all(first[1] <= second[0] for first, second in pairwise(spans))


@pytest.mark.slow
def test_multiprocessing_and_joblib(project):
    times = [*map(float, run(sys.executable, "main.py", **project).split())]
    assert (len(times), fullest_window(times, 0.5) <= 10) == (30, True)
