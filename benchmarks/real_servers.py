"""Two processes on one Redis learn the limits of real servers, from cold."""

import sys
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from fleet import delayed
from servers import RedisServer, free_port, program, running
from support import processes
from timing import target

SECONDS, THREADS = 40, 10
LIMIT, WINDOW = 50, 5
RATE = LIMIT // WINDOW
SLOTS = 5
WORK = SLOTS / RATE  # seconds for each request, where it is those at once that are limited

NGINX = """daemon off; master_process off; pid {folder}/pid; error_log /dev/null; events {{}}
http {{
    access_log off; limit_req_zone $server_port zone=all:1m rate={rate}r/s;
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
    server {{ listen 127.0.0.1:{port}; location / {{ limit_req zone=all {burst}; empty_gif; }} }}
}}
"""
NGINX_CONNECTIONS = """daemon off; master_process off; pid {folder}/pid; error_log /dev/null;
events {{}}
http {{
    access_log off; limit_conn_zone $server_port zone=all:1m;
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
    server {{
        listen 127.0.0.1:{port};
        location / {{ limit_conn all {slots}; proxy_pass http://127.0.0.1:{backend}; }}
    }}
}}
"""
HAPROXY = """frontend all
    mode http
    timeout client 60s
    bind 127.0.0.1:{port}
    stick-table type ip size 10 expire 60s store http_req_rate({window}s)
    http-request track-sc0 src
    http-request deny deny_status 429 if {{ sc_http_req_rate(0) gt {limit} }}
    http-request return status 200
"""
FLASK = """from flask import Flask
from flask_limiter import Limiter

app = Flask(__name__)
app.add_url_rule("/", "all", lambda: "fine")
limits = ["{limit} per {window} seconds"]
Limiter(lambda: "all", app=app, default_limits=limits, strategy="{strategy}", headers_enabled=True)
app.run("127.0.0.1", {port})
"""
CLIENT = """
import os, sys, threading, time, httpx
from throttle import rate_limited

url, store, name, seconds, threads = sys.argv[1:]
http, replies, results = httpx.Client(trust_env=False), [], []

@rate_limited(learn=True, mode="block", retries=5, name=name, store=store)
def get():
    replies.append((response := http.get(url)).is_success)
    return response

def caller():
    while True:
        results.append(get().is_success)

input("ready\\n")
for _ in range(int(threads)):
    threading.Thread(target=caller).start()
time.sleep(int(seconds))
print(replies.count(True), replies.count(False), results.count(False), flush=True)
os._exit(0)
"""


class Slow(BaseHTTPRequestHandler):
    def do_GET(self):
        time.sleep(WORK)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


def with_slow_backend(run, nginx):
    with ThreadingHTTPServer(("127.0.0.1", 0), Slow) as backend:
        threading.Thread(target=backend.serve_forever).start()
        try:
            return run(nginx, NGINX_CONNECTIONS, slots=SLOTS, backend=backend.server_port)
        finally:
            backend.shutdown()


def measure(store, command, settings, clients=2, **values):
    """Return how many requests were served and refused, and how many refusals a caller saw."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "settings")
        numbers = {"limit": LIMIT, "window": WINDOW, "rate": RATE}
        path.write_text(settings.format(folder=folder, port=port, **numbers, **values))
        job = (f"http://127.0.0.1:{port}", store, uuid.uuid4().hex, SECONDS, THREADS)
        with running([*command, path], port), processes(CLIENT, *[job] * clients) as fleet:
            counts = [map(int, each.stdout.readline().split()) for each in fleet]
    return [*map(sum, zip(*counts, strict=True))]


def real_servers():
    nginx = [program("nginx", package="nginx"), "-e", "/dev/null", "-c"]
    haproxy = [program("haproxy", package="haproxy"), "-f"]
    print(
        f"\nreal servers that allow {RATE} a second: two processes on Redis, {SECONDS} s from cold"
    )
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as redis:
        run, quota = partial(measure, redis.url), RATE * SECONDS
        flask, burst = partial(run, [sys.executable], FLASK), "burst=20 nodelay"
        # For each: how to run it, its quota, the least % to use, and the most % refused.
        cases = {
            f"Flask-Limiter, {each}": (partial(flask, strategy=each), quota, 85, 0.3)
            for each in ("fixed-window", "moving-window", "sliding-window-counter")
        } | {
            "nginx with a burst": (partial(run, nginx, NGINX, burst=burst), quota + 20, 80, 4),
            "HAProxy": (partial(run, haproxy, HAPROXY), quota, 80, 4),
            "nginx with no burst": (partial(run, nginx, NGINX, burst=""), quota, 65, 3),
            "nginx with limit_conn": (partial(with_slow_backend, run, nginx), quota, 80, 4),
        }
        with ThreadPoolExecutor(4) as pool:  # They wait nearly all the time.
            results = pool.map(lambda case: case[0](), cases.values())
            for (title, (_, most, least_used, most_refused)), counts in zip(
                cases.items(), results, strict=True
            ):
                served, refused, lost = counts
                target(f"{title}: % used", 100 * served / most, at_least=least_used)
                target(
                    f"{title}: % refused", 100 * refused / (served + refused), at_most=most_refused
                )
                target(f"{title}: refusals that reached a caller", lost, at_most=0)


def distant_learners():
    print("\neight processes on a Redis 20 ms away, beside one in memory")
    nginx = [program("nginx", package="nginx"), "-e", "/dev/null", "-c"]
    cases = {
        "Flask-Limiter": ([sys.executable], FLASK, {"strategy": "moving-window"}),
        "nginx with a burst": (nginx, NGINX, {"burst": "burst=20 nodelay"}),
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(folder) as redis,
        delayed(redis, 20) as url,
        ThreadPoolExecutor() as pool,
    ):
        for title, (command, settings, values) in cases.items():
            runs = [
                pool.submit(measure, store, command, settings, clients, **values)
                for store, clients in (("memory://", 1), (url, 8))
            ]
            one, eight = (each.result() for each in runs)
            lost = 100 * (one[0] - eight[0]) / (RATE * SECONDS)
            target(f"{title}: the points of quota lost", lost, at_most=5)
            more = [100 * refused / (served + refused) for served, refused, _ in (one, eight)]
            target(f"{title}: the points more refused", more[1] - more[0], at_most=5)
