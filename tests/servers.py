"""Real Redis servers, and a proxy that can misbehave, on loopback."""

import contextlib
import os
import select
import shutil
import signal
import socket
import subprocess
import threading

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from support import wait_until


def server_program():
    found = shutil.which("redis-server") or shutil.which("valkey-server")
    wanted = os.environ.get("THROTTLE_TEST_SERVER") or found
    if wanted:
        return wanted
    missing = (
        "no redis-server or valkey-server on PATH, so the Redis tests did not run: "
        "get one with `apt install redis-server` or `brew install redis`"
    )
    if os.environ.get("CI"):
        pytest.fail(missing)
    pytest.skip(missing)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class RedisServer:
    def __init__(self, folder, *options, password=None):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.command = [server_program(), "--port", str(self.port), "--bind", "127.0.0.1"]
        self.command += ["--dir", str(folder), "--save", "", *options]
        self.command += ["--requirepass", password] if password else []
        self.client = redis.Redis(
            "127.0.0.1", self.port, password=password, retry=Retry(NoBackoff(), 1)
        )

    def start(self):
        self.process = subprocess.Popen(self.command, stdout=subprocess.DEVNULL)

        def answers():
            with contextlib.suppress(redis.ConnectionError):
                return self.client.ping()

        wait_until(answers)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.client.connection_pool.disconnect()

    @contextlib.contextmanager
    def hung(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    __enter__ = start

    def __exit__(self, *error):
        self.kill()


@contextlib.contextmanager
def redis_cluster(folder):
    with contextlib.ExitStack() as stack:
        nodes, buses = [], [free_port() for _ in range(3)]
        for number, bus in enumerate(buses):
            options = ["--cluster-enabled", "yes", "--cluster-port", str(bus)]
            options += ["--cluster-config-file", f"nodes-{number}.conf"]
            nodes.append(node := stack.enter_context(RedisServer(folder, *options)))
            node.client.execute_command("CLUSTER ADDSLOTS", *range(16384)[number * 5462 :][:5462])
            node.client.execute_command("CLUSTER MEET", "127.0.0.1", nodes[0].port, buses[0])

        def is_up(node):
            return node.client.cluster("INFO")["cluster_state"] == "ok"

        wait_until(lambda: all(map(is_up, nodes)), timeout=30)
        yield nodes


class LossyProxy:
    """Forwards to a server. While `drops` is positive, a script's reply is lost instead."""

    def __init__(self, port):
        self.drops = 0
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(0.05)
        self.port = self._listener.getsockname()[1]
        self._open = True
        self._threads = [threading.Thread(target=self._accept)]

    def __enter__(self):
        self._threads[0].start()
        return self

    def __exit__(self, *error):
        self._open = False
        for thread in self._threads:
            thread.join()
        self._listener.close()

    def _accept(self):
        while self._open:
            with contextlib.suppress(TimeoutError):
                client, _ = self._listener.accept()
                self._threads.append(threading.Thread(target=self._relay, args=[client]))
                self._threads[-1].start()

    def _relay(self, client):
        with client, socket.create_connection(self._target) as server:
            asked = b""
            while self._open:
                for source in select.select([client, server], [], [], 0.05)[0]:
                    data = source.recv(65536)
                    if not data:
                        return
                    if source is client:
                        asked = data
                        server.sendall(data)
                    elif self.drops and b"EVALSHA" in asked and b"NOSCRIPT" not in data:
                        self.drops -= 1
                        return
                    else:
                        client.sendall(data)
