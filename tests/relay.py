"""A link on loopback that is slow, and can lose or hold back what it carries."""

import asyncio
import contextlib
import socket
import threading


class Relay:
    """Forwards to `port`, adding `round_trip` seconds. Faults strike requests that have `mark`.

    While `drops` is positive a reply is lost, while `swallows` is a request is, and while
    `withholds` is a request is kept until `release`. Each time, the client's connection breaks.
    """

    records = False  # whether to fill `turns`

    def __init__(self, port, round_trip=0, mark=b"EVALSHA"):
        self.drops = self.swallows = self.withholds = self.round_trips = 0
        self.round_trip, self.target, self._mark = round_trip, port, mark
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
        self.port = self._listener.getsockname()[1]
        self._withheld, self._writers = [], set()
        self.turns = []  # for each connection, what the client sent between replies

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._serve()])
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        self._loop.close()

    def release(self):
        """Let the withheld requests arrive, and wait until the server has answered them."""

        async def send():
            while self._withheld:
                reader, writer, data = self._withheld.pop()
                writer.write(data)
                await reader.read(1)
                writer.close()

        asyncio.run_coroutine_threadsafe(send(), self._loop).result(10)

    async def _serve(self):
        server = await asyncio.start_server(self._connect, sock=self._listener, backlog=2048)
        await self._stop.wait()
        server.close()
        for writer in self._writers:
            writer.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        await asyncio.gather(*others, return_exceptions=True)
        await asyncio.sleep(0)

    async def _connect(self, from_client, to_client):
        try:
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self.target)
        except OSError:
            to_client.close()
            return
        self._writers |= {to_client, to_server}
        for writer in (to_client, to_server):
            writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        asked, is_kept = b"", False
        self.turns.append(turns := [bytearray()])

        async def replies():
            while data := await from_server.read(1 << 18):
                if self.drops and self._mark in asked and b"NOSCRIPT" not in data:
                    self.drops -= 1
                    break
                turns.extend([bytearray()] if turns[-1] else [])
                self._forward(to_client, data)
            to_client.close()

        replying = asyncio.create_task(replies())
        with contextlib.suppress(OSError):
            while asked := await from_client.read(1 << 18):
                if self._mark in asked:
                    self.round_trips += 1
                    if self.swallows:
                        self.swallows -= 1
                        break
                    if self.withholds:
                        self.withholds, is_kept = self.withholds - 1, True
                        break
                if self.records:
                    turns[-1] += asked
                self._forward(to_server, asked)
        replying.cancel()
        await asyncio.gather(replying, return_exceptions=True)
        if is_kept:
            self._withheld.append((from_server, to_server, asked))
        else:
            await asyncio.sleep(self.round_trip)
            to_server.close()
        to_client.close()

    def _forward(self, writer, data):
        def write():
            if not writer.is_closing():
                writer.write(data)

        self._loop.call_later(self.round_trip / 2, write) if self.round_trip else write()
