"""A stand-in vendor on loopback, with a strict limit and a slow network in front of it."""

import json
import math
import random
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Vendor(ThreadingHTTPServer):
    """Serves `limit` requests, and `tokens` tokens, in any `window` seconds for each API key.

    A request counts when it arrives. Getting here takes up to `jitter` seconds, `cold_start` more
    on a new connection, and for one request in twenty up to `straggle` more. Replies say how many
    requests remain, but not what the limit is. `limits_by_key` overrides `limit`.
    """

    request_queue_size = 256
    TOKENS_PER_COMPLETION = 150

    def __init__(self, limit, window, *, tokens=math.inf, jitter=0.03, cold_start=0, straggle=0):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.limit, self.window, self.tokens = limit, window, tokens
        self.limits_by_key = {}
        self.jitter, self.cold_start, self.straggle = jitter, cold_start, straggle
        self.served, self.refused = [], []  # arrival times
        self._recent = defaultdict(list)
        self._dice = random.Random(0)
        self._lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def travel_time(self, is_cold):
        straggles = self._dice.random() < 0.05
        delay = self._dice.uniform(0, self.straggle if straggles and self.straggle else self.jitter)
        return delay + (self.cold_start if is_cold else 0)

    def admit(self, api_key, tokens):
        """Count a request if it fits. Return whether it did, and the headers that say so."""
        with self._lock:
            now, recent = time.monotonic(), self._recent[api_key]
            recent[:] = [(at, spent) for at, spent in recent if at > now - self.window]
            limit = self.limits_by_key.get(api_key, self.limit)
            fits = len(recent) < limit and tokens + sum(n for _, n in recent) <= self.tokens
            (self.served if fits else self.refused).append(now)
            recent += [(now, tokens)] * fits
            next_to_expire = recent[max(0, len(recent) - limit)][0]
            reset = math.ceil((next_to_expire + self.window - now) * 1000) / 1000
            headers = {
                "X-RateLimit-Remaining": max(0, limit - len(recent)),
                "X-RateLimit-Reset-After": reset,
            }
            return fits, headers if fits else headers | {"Retry-After": reset}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    is_cold = True

    def do_GET(self):
        self.answer({"path": self.path}, tokens=0)

    def do_POST(self):
        """Answer like a chat completions endpoint."""
        self.rfile.read(int(self.headers["Content-Length"]))
        tokens = self.server.TOKENS_PER_COMPLETION
        usage = {"prompt_tokens": 10, "completion_tokens": tokens - 10, "total_tokens": tokens}
        choices = [{"index": 0, "message": {"role": "assistant", "content": "A summary."}}]
        self.answer({"choices": choices, "usage": usage}, tokens)

    def answer(self, content, tokens):
        time.sleep(self.server.travel_time(self.is_cold))
        self.is_cold = False
        fits, headers = self.server.admit(self.headers["Authorization"], tokens)
        body = json.dumps(content if fits else {"error": {"message": "slow down"}}).encode()
        self.send_response(200 if fits else 429)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass
