"""Carries TCP connections between the loopbacks of two network namespaces, and changes neither."""

import contextlib
import ctypes
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

_CLONE_NEWNET = 0x40000000


class Bridge:
    """Listens in the namespace of process `source`, and connects in that of `target`. None means ours."""

    def __init__(self, source, target, address, port=0):
        self._listener = inside(source, socket.create_server, ("127.0.0.1", port))
        self.port = self._listener.getsockname()[1]
        self._open = set()
        threading.Thread(target=self._accept, args=(target, address), daemon=True).start()

    def close(self):
        for each in (self._listener, *self._open.copy()):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self, target, address):
        # Threads inherit the namespace of the one that starts them.
        _enter(target)
        with contextlib.suppress(OSError):
            while True:
                caller, _ = self._listener.accept()
                threading.Thread(target=self._carry, args=(caller, address), daemon=True).start()

    def _carry(self, caller, address):
        with caller, contextlib.suppress(OSError), socket.create_connection(address) as callee:
            self._open |= {caller, callee}
            back = threading.Thread(target=_pump, args=(callee, caller), daemon=True)
            back.start()
            _pump(caller, callee)
            back.join()
            self._open -= {caller, callee}


def inside(pid, function, *arguments):
    """Calls the function in a thread that has entered the network of process `pid`."""
    with ThreadPoolExecutor(1, initializer=_enter, initargs=[pid]) as thread:
        return thread.submit(function, *arguments).result()


def _enter(pid):
    if pid is not None:
        with open(f"/proc/{pid}/ns/net") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "setns")


def _pump(source, sink):
    how = socket.SHUT_RDWR
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 18):
            sink.sendall(data)
        how = socket.SHUT_WR
    with contextlib.suppress(OSError):
        sink.shutdown(how)
