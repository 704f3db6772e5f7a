"""An HTTP server on loopback that answers as a test tells it to."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Reply(NamedTuple):
    """A `body` that is not bytes is an iterable of chunks."""

    status: int = 200
    headers: object = ()
    body: object = b"fine"


class Request(NamedTuple):
    method: str
    path: str
    body: bytes
    headers: object


class ScriptedServer(ThreadingHTTPServer):
    """`script` is a function from a request to its reply, or a list of the first replies."""

    request_queue_size = 512

    def __init__(self, script=()):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        replies = None if callable(script) else iter(script)
        self.script = script if callable(script) else lambda request: next(replies, Reply())

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        request = Request(self.command, self.path, self.read_body(), self.headers)
        self.server.requests.append(request)
        status, headers, body = self.server.script(request)
        self.send_response(status)
        for name, value in headers.items() if isinstance(headers, dict) else headers:
            self.send_header(name, str(value))
        if isinstance(body, bytes):
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
            return
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for chunk in body:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    do_POST = do_PUT = do_GET

    def read_body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while "Transfer-Encoding" in self.headers:
            size = int(self.rfile.readline(), 16)
            body += self.rfile.read(size + 2)[:-2]
            if not size:
                break
        return body

    def log_message(self, *args):
        pass
