"""Ways to reach a guest that listens on a socket."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

#: Gives a connected stream socket, which the caller then owns. It raises OSError or a SandyardError.
Dialer = Callable[[], Awaitable[socket.socket]]

_LONGEST_UNIX_PATH = 100


def unix_dialer(path: str | Path) -> Dialer:
    """It follows symlinks, so the sandbox must not be able to replace any part of `path`."""
    address = os.fsencode(path)

    async def dial() -> socket.socket:
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.setblocking(False)
            while not _connect(sock, address):  # noqa: ASYNC110 - the kernel has no event for this.
                await asyncio.sleep(0.01)
        except BaseException:
            sock.close()
            raise
        return sock

    return dial


def _connect(sock: socket.socket, address: bytes) -> bool:
    """A Unix socket connects at once, unless the listener's queue is full."""
    try:
        if len(address) <= _LONGEST_UNIX_PATH:
            sock.connect(address)
        else:
            handle = os.open(address, os.O_PATH)
            try:
                sock.connect(f"/proc/self/fd/{handle}")
            finally:
                os.close(handle)
    except BlockingIOError:
        return False
    return True


def tcp_dialer(host: str, port: int) -> Dialer:
    """`host` is an IP address."""

    async def dial() -> socket.socket:
        sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        try:
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().sock_connect(sock, (host, port))
        except BaseException:
            sock.close()
            raise
        return sock

    return dial
