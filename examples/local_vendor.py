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
    on a new connection, and for one request in twenty up to `straggle` more.
    """

    request_queue_size = 256
    TOKENS_PER_COMPLETION = 150

    def __init__(self, limit, window, *, tokens=math.inf, jitter=0.03, cold_start=0, straggle=0):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.limit, self.window, self.tokens = limit, window, tokens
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
        """Count a request and return 0, or return the seconds until there may be room."""
        with self._lock:
            now, recent = time.monotonic(), self._recent[api_key]
            recent[:] = [(at, spent) for at, spent in recent if at > now - self.window]
            if len(recent) >= self.limit or tokens + sum(n for _, n in recent) > self.tokens:
                self.refused.append(now)
                return recent[0][0] + self.window - now
            recent.append((now, tokens))
            self.served.append(now)
            return 0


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
        wait = self.server.admit(self.headers["Authorization"], tokens)
        body = json.dumps({"error": {"message": "slow down"}} if wait else content).encode()
        self.send_response(429 if wait else 200)
        if wait:
            self.send_header("Retry-After", str(math.ceil(wait * 1000) / 1000))
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass
