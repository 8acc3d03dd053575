"""Reads the server name from a TLS ClientHello (RFC 8446, 4.1.2; RFC 6066, 3), and consumes nothing."""

from sandyard_server.hostnames import canonical_host
from sandyard_server.network.streams import Stream

#: A fatal `access_denied` alert.
ACCESS_DENIED = b"\x15\x03\x03\x00\x02\x02\x31"
_HANDSHAKE_RECORD = b"\x16\x03"
_MAX_HELLO = 64 * 1024
#: Of records, and of extensions. Thousands of tiny ones would hold up the event loop.
_MAX_PARTS = 512


async def begins_with_tls(stream: Stream) -> bool:
    """Waits for the first bytes. A stream that ends before any raises EOFError."""
    start = await stream.read()
    if not start:
        raise EOFError
    if start == _HANDSHAKE_RECORD[:1]:
        start += await stream.read()
    stream.unread(start)
    return start.startswith(_HANDSHAKE_RECORD)


async def server_name(stream: Stream) -> str | None:
    """Raises ValueError for anything that a server might read in another way."""
    seen, message, position, records = bytearray(), bytearray(), 0, 0

    async def need(size: int) -> None:
        if size > _MAX_HELLO:
            raise ValueError("it is too long")
        while len(seen) < size:
            if not (data := await stream.read()):
                raise ValueError("it is cut short")
            seen.extend(data)

    # A hello can be spread over several records.
    while len(message) < 4 + int.from_bytes(message[1:4]):
        if (records := records + 1) > _MAX_PARTS:
            raise ValueError("it has too many records")
        await need(position + 5)
        if not seen.startswith(_HANDSHAKE_RECORD, position):
            raise ValueError("it is mixed with other records")
        end = position + 5 + int.from_bytes(seen[position + 3 : position + 5])
        await need(end)
        message += seen[position + 5 : end]
        position = end
    stream.unread(bytes(seen))
    return _name_in(bytes(message))


def _name_in(message: bytes) -> str | None:
    body, extra = _vector(message[1:], 3)
    if message[0] != 1 or extra:
        raise ValueError("it is not one ClientHello")
    rest = body[34:]
    # The session id, the cipher suites and the compression methods.
    for width in (1, 2, 1):
        _, rest = _vector(rest, width)
    extensions = _vector(rest, 2)[0] if rest else b""
    found, count = None, 0
    while extensions:
        if (count := count + 1) > _MAX_PARTS:
            raise ValueError("it has too many extensions")
        kind, (data, extensions) = extensions[:2], _vector(extensions[2:], 2)
        if kind == b"\0\0":
            names, after_list = _vector(data, 2)
            name, after_name = _vector(names[1:], 2)
            if found is not None or after_list or after_name or names[0] != 0:
                raise ValueError("it has more than one server name")
            try:
                found = canonical_host(name.decode("ascii"))
            except ValueError:
                raise ValueError("its server name is not a host name") from None
    return found


def _vector(data: bytes, width: int) -> tuple[bytes, bytes]:
    """Splits off a field that begins with its length."""
    end = width + int.from_bytes(data[:width])
    if end > len(data):
        raise ValueError("a length in it is wrong")
    return data[width:end], data[end:]
