"""An unreliable network between a client and a server's Unix socket."""

import contextlib
import select
import socket
import threading
import time


class Relay:
    """Listens on loopback. It drops a connection that has been quiet for `idle_seconds`."""

    def __init__(self, server, *, idle_seconds=None, bytes_per_second=None):
        self._path = next(a for a in server.addresses if a.startswith("unix://")).removeprefix("unix://")
        self._idle_seconds = idle_seconds
        self._bytes_per_second = bytes_per_second
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._pairs = []
        self._threads = []
        self._closed = False
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        #: While true, requests arrive and their replies vanish.
        self.swallowing = False
        #: While true, new connections are closed at once.
        self.refusing = False
        self.connections = 0
        self.idle_drops = 0

    def __enter__(self):
        self._start(self._accept)
        return self

    def __exit__(self, *_):
        self._closed = True
        self._threads[0].join()
        self._listener.close()
        self.cut()
        for thread in self._threads:
            thread.join(30)
        for pair in self._pairs:
            pair.close()

    def cut(self):
        for pair in list(self._pairs):
            pair.cut()
        self.swallowing = False

    def _start(self, work, *args):
        self._threads.append(thread := threading.Thread(target=work, args=args, daemon=True))
        thread.start()

    def _accept(self):
        while not self._closed:
            if not select.select([self._listener], [], [], 0.1)[0]:
                continue
            pair = _Pair(self._listener.accept()[0], socket.socket(socket.AF_UNIX))
            pair.client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self.refusing or pair.server.connect_ex(self._path):
                pair.close()
                continue
            self.connections += 1
            self._pairs.append(pair)
            self._start(self._pump, pair, pair.client, pair.server)
            self._start(self._pump, pair, pair.server, pair.client)

    def _pump(self, pair, source, sink):
        waiting = select.poll()
        waiting.register(source, select.POLLIN)
        with contextlib.suppress(OSError):
            while True:
                if not waiting.poll(self._idle_seconds and self._idle_seconds * 250):
                    if time.monotonic() - pair.last_used < self._idle_seconds:
                        continue
                    self.idle_drops += 1
                    break
                if not (data := source.recv(1 << 16)):
                    break
                pair.last_used = time.monotonic()
                if not (self.swallowing and sink is pair.client):
                    sink.sendall(data)
                if self._bytes_per_second:
                    time.sleep(len(data) / self._bytes_per_second)
        pair.cut()


class _Pair:
    def __init__(self, client, server):
        self.client, self.server, self.last_used = client, server, time.monotonic()

    def cut(self):
        for end in (self.client, self.server):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.client.close()
        self.server.close()
