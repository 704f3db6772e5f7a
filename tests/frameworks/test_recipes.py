"""The files in docs/recipes.md, docs/pools.md and docs/clients.md, run as they stand."""

import json
import sys
import time
from collections import Counter, defaultdict
from importlib.util import find_spec
from itertools import pairwise
from urllib.parse import urlsplit

import pytest

from scripted_server import Reply, ScriptedServer
from support import fullest_window, run

JSON = {"Content-Type": "application/json"}
COMPLETION = {"id": "done", "choices": [{"message": {"role": "assistant", "content": "done"}}]}


def run_script(script, project, *args, **variables):
    project["env"] |= {"no_proxy": "127.0.0.1", **variables}
    (project["cwd"] / "script.py").write_text(f"if True:{script}")
    return run(sys.executable, "script.py", *args, **project)


def test_the_crawler_is_polite_to_each_host_and_each_site(project):
    robots = {"slow.test": b"User-agent: *\nCrawl-delay: 2\nDisallow: /private"}
    arrivals = defaultdict(list)

    def proxy(request):  # Every host is this server.
        url = urlsplit(request.path)
        arrivals[url.hostname].append((url.path, time.monotonic()))
        if url.hostname == "down.test":
            return Reply(500)
        return Reply(body=robots.get(url.hostname, b""))

    script = """
        import asyncio
        from crawler import crawl

        hosts = ["slow.test", "down.test", *(f"{n}.site.test" for n in range(6))]
        hosts += [f"other-{n}.test" for n in range(60)]
        pages = asyncio.run(crawl({f"http://{host}": ["/page", "/private"] for host in hosts}))
        print(*map(len, pages))
    """
    with ScriptedServer(proxy) as server:
        assert run_script(script, project, http_proxy=server.url).split() == ["1", "0"] + ["2"] * 66
    assert [path for path, _ in arrivals["slow.test"]] == ["/robots.txt", "/page"]
    for host, seen in arrivals.items():
        delay = 2 if host == "slow.test" else 1
        assert all(later - earlier >= delay for (_, earlier), (_, later) in pairwise(seen))
    at_site = [at for host in arrivals if host.endswith(".site.test") for _, at in arrivals[host]]
    assert fullest_window(at_site, 1) == 4


ACCOUNTS = """
import time

checked = []

def is_password_of(user, password):
    checked.append(password)
    time.sleep(0.02)
    return password == "right"
"""


@pytest.mark.parametrize(("recipe", "minutes"), [("logins", 15), ("lockout", 60)])
def test_only_failed_logins_count_even_among_thirty_at_once(project, recipe, minutes):
    (project["cwd"] / "accounts.py").write_text(ACCOUNTS)
    script = f"""
        from concurrent.futures import ThreadPoolExecutor
        from accounts import checked
        from {recipe} import log_in
        from throttle import RateLimitExceeded

        assert all(log_in("ann", "right") for _ in range(8))
        with ThreadPoolExecutor(30) as pool:
            guesses = [pool.submit(log_in, user, "wrong") for user in ["ann", " Ann"] * 15]
        rejected = sum(isinstance(each.exception(), RateLimitExceeded) for each in guesses)
        print(checked.count("wrong"), rejected, log_in("bob", "right"))
        try:
            log_in("ann", "right")
        except RateLimitExceeded as rejection:
            print(round(rejection.retry_after / 60))
    """
    assert run_script(script, project) == f"5 25 True\n{minutes}\n"


def test_the_runs_of_a_cron_job_share_the_days_quota(project):
    (project["cwd"] / "addresses.py").write_text("geocode, pending = print, lambda: range(600)")
    runs = [run(sys.executable, "geocode.py", **project) for _ in range(3)]
    assert [len(each.split()) for each in runs] == [600, 400, 0]


def test_a_cell_that_is_run_again_keeps_what_was_spent(project):
    script = """
        from pathlib import Path
        from IPython.core.interactiveshell import InteractiveShell
        from throttle import registry

        shell, cell = InteractiveShell.instance(), Path("cell.py").read_text()
        for rule in ("20/hour", "40/hour"):
            shell.run_cell(cell.replace("20/second", rule)).raise_error()
            print(registry.get("vendor").remaining_requests())
        registry.reset()
        shell.run_cell(cell).raise_error()
        print(len(shell.user_ns["pages"]))
    """
    assert run_script(script, project).split() == ["5", "10", "15"]


def test_the_pool_spreads_calls_over_its_keys(project):
    script = """
        from pooled import client
        for _ in range(6):
            client.chat.completions.create(model="m", messages=[])
    """
    with ScriptedServer(lambda _: Reply(200, JSON, json.dumps(COMPLETION).encode())) as server:
        run_script(script, project, OPENAI_BASE_URL=server.url, OPENAI_API_KEYS="a, b,c")
    sent = Counter(request.headers["Authorization"] for request in server.requests)
    assert sent == {"Bearer a": 2, "Bearer b": 2, "Bearer c": 2}


SDK_CALLS = {
    "google.genai": """
        from with_genai import client
        print(client.models.generate_content(model="m", contents="hello").text)
    """,
    "stripe": """
        import sys
        from with_stripe import stripe
        stripe.api_key, stripe.api_base, stripe.max_network_retries = "dummy", sys.argv[1], 0
        print(stripe.Customer.create().id)
    """,
    "huggingface_hub": """
        import with_hub
        from huggingface_hub import close_session, model_info
        close_session()
        print(model_info("any/model").id)
    """,
}


def replies_after_a_refusal():
    body = COMPLETION | {"candidates": [{"content": {"parts": [{"text": "done"}]}}]}
    refusal = Reply(429, JSON | {"Retry-After": "0.05"}, b'{"error": {}}')
    return [refusal, Reply(200, JSON, json.dumps(body).encode())]


@pytest.mark.parametrize("sdk", SDK_CALLS)
def test_an_sdk_never_sees_the_refusal(project, sdk):
    with ScriptedServer(replies_after_a_refusal()) as server:
        urls = dict.fromkeys(["GOOGLE_GEMINI_BASE_URL", "HF_ENDPOINT"], server.url)
        keys = dict.fromkeys(["GOOGLE_API_KEY", "HF_TOKEN"], "dummy")
        variables = urls | keys | {"HF_HUB_DISABLE_TELEMETRY": "1"}  # which is one more request
        assert run_script(SDK_CALLS[sdk], project, server.url, **variables) == "done\n"
    assert len(server.requests) == 2


@pytest.mark.skipif(not find_spec("langchain_openai"), reason="LangChain is not installed")
def test_both_of_langchains_clients_are_limited(project):
    script = """
        import asyncio
        from with_langchain import chat
        print(chat.invoke("hello").content, asyncio.run(chat.ainvoke("hello")).content)
    """
    with ScriptedServer(replies_after_a_refusal() * 2) as server:
        printed = run_script(script, project, OPENAI_BASE_URL=server.url, OPENAI_API_KEY="dummy")
    assert printed == "done done\n"
    assert [each.headers["X-Stainless-Retry-Count"] for each in server.requests] == ["0"] * 4
