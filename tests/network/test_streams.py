"""The proxy's byte streams."""

import asyncio
import socket

import pytest

from sandyard_server.network.streams import SocketStream


async def test_writing_after_the_end_is_a_connection_error():
    """As TLS does when it sends a late alert. Callers expect no other kind of error."""
    ours, theirs = socket.socketpair()
    with theirs:
        stream = SocketStream(await asyncio.open_connection(sock=ours))
        await stream.end()
        with pytest.raises(ConnectionError):
            await stream.write(b"late")
        stream.close()
