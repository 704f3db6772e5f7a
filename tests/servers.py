"""Real Redis and PostgreSQL servers, on loopback."""

import contextlib
import glob
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from support import wait_until
from throttle.stores import PostgresStore, RedisStore


def program(*names, package, also_in=()):
    """Return the first of `names` that is installed. Without one, skip the test, or fail in CI."""
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin", *also_in])
    for name in names:
        if found := shutil.which(name, path=path):
            return found
    missing = f"no {' or '.join(names)} was found, so its tests did not run: install {package}"
    if os.environ.get("CI"):
        pytest.fail(missing)
    pytest.skip(missing)


def server_program():
    wanted = os.environ.get("THROTTLE_TEST_SERVER")
    return wanted or program("redis-server", "valkey-server", package="redis-server")


def spawn(command, last_signal="KILL", **options):
    """Start a server. On Linux it gets `last_signal` if this process dies, however that happens."""
    tie = ["setpriv", "--pdeathsig", last_signal] if sys.platform == "linux" else []
    return subprocess.Popen([*tie, *map(str, command)], **options)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _own_ports():
    """Yield this worker's ports, which lie below those that the system gives out.

    Any connection could take one of the system's before a server binds it, or during a restart.
    """
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = range(10_000 + worker, 32_768, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
    yield from random.Random().sample(ports, len(ports))  # Another run may be using them too.


_ports = _own_ports()


def free_port():
    """Return a port that nothing uses, and that no other test will be given."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := next(_ports)))
            return port


def wait_for_start(process, answers, log):
    """Wait until a server answers. If it does not, end it, and show its log."""
    try:
        wait_until(lambda: process.poll() is not None or answers(), timeout=30)
        assert process.poll() is None, "the server stopped"
    except BaseException as error:
        process.kill()
        process.wait()
        error.add_note(log.read_text()[-2000:])
        raise


class RedisServer:
    refusal = redis.ConnectionError

    def __init__(self, folder, *options, password=None):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.log = Path(folder, f"redis-{self.port}.log")
        self.command = [server_program(), "--port", str(self.port), "--bind", "127.0.0.1"]
        self.command += ["--dir", str(folder), "--save", "", *options]
        self.command += ["--requirepass", password] if password else []
        self.client = redis.Redis(
            "127.0.0.1", self.port, password=password, retry=Retry(NoBackoff(), 1)
        )

    def store(self, port=None, **options):
        return RedisStore(f"redis://127.0.0.1:{port or self.port}/0", **options)

    def accounts(self):
        """Return the keys, without the limiters' records."""
        return [key for key in self.client.keys("*") if b":v1::" not in key]

    def crash(self):
        """Go down, keeping the data."""
        self.client.save()
        self.kill()

    def start(self):
        with self.log.open("a") as log:
            self.process = spawn(self.command, stdout=log)

        def answers():
            with contextlib.suppress(redis.ConnectionError):
                return self.client.ping()

        wait_for_start(self.process, answers, self.log)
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
def redis_cluster(folder, *more_options):
    with contextlib.ExitStack() as stack:
        nodes, buses = [], [free_port() for _ in range(3)]
        for number, bus in enumerate(buses):
            options = ["--cluster-enabled", "yes", "--cluster-port", str(bus), *more_options]
            options += ["--cluster-config-file", f"nodes-{number}.conf"]
            nodes.append(node := stack.enter_context(RedisServer(folder, *options)))
            node.client.execute_command("CLUSTER ADDSLOTS", *range(16384)[number * 5462 :][:5462])
            node.client.execute_command("CLUSTER MEET", "127.0.0.1", nodes[0].port, buses[0])

        def is_up(node):
            info = node.client.cluster("INFO")  # It may be "ok" before it knows the other nodes.
            return info["cluster_state"] == "ok" and int(info["cluster_slots_ok"]) == 16384

        wait_until(lambda: all(map(is_up, nodes)), timeout=30)
        yield nodes


class PostgresServer:
    """PostgreSQL will not run as root, so then it runs as nobody, in a folder of its own."""

    def __init__(self):
        import psycopg

        self.refusal = psycopg.OperationalError
        self._psycopg = psycopg
        debian = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
        self._initdb, self._postgres = (
            program(name, package="postgresql", also_in=debian) for name in ("initdb", "postgres")
        )
        self.port = free_port()
        self.url = self.url_at(self.port)
        self.as_user = {"user": 65534} if os.geteuid() == 0 else {}

    def url_at(self, port, user="postgres"):
        return f"postgresql://{user}@127.0.0.1:{port}/postgres?sslmode=disable"

    def store(self, port=None, **options):
        return PostgresStore(self.url_at(port or self.port), **options)

    def query(self, statement):
        with self._psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def __enter__(self):
        self.folder = tempfile.mkdtemp(prefix="throttle-postgres-")
        if self.as_user:
            shutil.chown(self.folder, self.as_user["user"])
        options = ["-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        command = [self._initdb, "-D", f"{self.folder}/data", *options]
        subprocess.run(command, check=True, capture_output=True, cwd="/", **self.as_user)
        return self.start()

    def __exit__(self, *error):
        self.kill()
        shutil.rmtree(self.folder)

    def start(self):
        command = [self._postgres, "-D", f"{self.folder}/data", "-h", "127.0.0.1", "-k", ""]
        command += ["-p", str(self.port), *self.settings]
        with (path := Path(self.folder, "postgres.log")).open("a") as log:
            self.process = spawn(command, stderr=log, cwd="/", **self.as_user)

        def answers():
            with contextlib.suppress(self.refusal):
                return self.query("SELECT 1")

        wait_for_start(self.process, answers, path)
        return self

    settings = ("-c", "fsync=off")

    def kill(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait()

    crash = kill

    @contextlib.contextmanager
    def hung(self):
        pid = self.process.pid
        os.kill(pid, signal.SIGSTOP)
        backends = [*map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]
        for backend in backends:
            os.kill(backend, signal.SIGSTOP)
        try:
            yield
        finally:
            for each in (*backends, pid):
                os.kill(each, signal.SIGCONT)


@contextlib.contextmanager
def running(command, port, **options):
    """Run a server program until the block ends."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with spawn(command, "TERM", **quiet | options) as process:
        try:
            wait_until(lambda: is_listening(port), timeout=30)
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def pgbouncer(server):
    """Yield the port of a PgBouncer in transaction mode, with fewer sessions than clients."""
    port, settings = free_port(), Path(server.folder, "pgbouncer.ini")
    settings.write_text(
        f"[databases]\npostgres = host=127.0.0.1 port={server.port} user=postgres\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\ndefault_pool_size = 2\n"
    )
    with running([program("pgbouncer", package="pgbouncer"), settings], port, **server.as_user):
        yield port
