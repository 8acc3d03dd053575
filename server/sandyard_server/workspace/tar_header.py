"""Tar headers. `tarfile` reads only from blocking files, and takes several times as long for each."""

import struct
from decimal import Decimal, InvalidOperation
from typing import NamedTuple

BLOCK = 512
FILE, HARD_LINK, SYMLINK, DIRECTORY, FIFO = b"0", b"1", b"2", b"5", b"6"
PAX, PAX_GLOBAL, LONG_NAME, LONG_LINK = b"x", b"g", b"L", b"K"

_LAYOUT = struct.Struct("100s8s8s8s12s12s8s1s100s8s80x155s12x")
_USTAR = b"ustar\x0000"
_CHECKSUM = slice(148, 156)
_SECOND = 10**9


class Header(NamedTuple):
    kind: bytes
    name: bytes
    link: bytes = b""
    size: int = 0
    mode: int = 0o644
    uid: int = 0
    gid: int = 0
    modified_ns: int = 0


def padding(size: int) -> int:
    return -size % BLOCK


def encode(header: Header) -> bytes:
    """Returns a ustar header, after a pax one if anything does not fit."""
    records = []
    if len(header.name) > 100:
        records.append(_record(b"path", header.name))
    if len(header.link) > 100:
        records.append(_record(b"linkpath", header.link))
    for key, value, limit in (
        (b"size", header.size, 8**11),
        (b"uid", header.uid, 8**7),
        (b"gid", header.gid, 8**7),
    ):
        if value >= limit:
            records.append(_record(key, b"%d" % value))
    if header.modified_ns % _SECOND or not 0 <= header.modified_ns < 8**11 * _SECOND:
        sign = b"-" if header.modified_ns < 0 else b""
        records.append(_record(b"mtime", b"%s%d.%09d" % (sign, *divmod(abs(header.modified_ns), _SECOND))))
    if not records:
        return _block(header)
    body = b"".join(records)
    if body.decode(errors="replace").encode() != body:
        body = _record(b"hdrcharset", b"BINARY") + body
    extension = _block(Header(PAX, b"././@PaxHeader", size=len(body)))
    return extension + body + bytes(padding(len(body))) + _block(header)


def decode(block: bytes) -> Header:
    """Reads a ustar, GNU or V7 header. Raises ValueError."""
    name, mode, uid, gid, size, modified, checksum, kind, link, magic, prefix = _LAYOUT.unpack(block)
    if _number(checksum) != sum(block) - sum(checksum) + 8 * ord(" "):
        raise ValueError("wrong checksum")
    name = until_nul(name)
    if magic == _USTAR and prefix[0]:
        name = until_nul(prefix) + b"/" + name
    if kind in (b"\0", b"7"):
        kind = DIRECTORY if name.endswith(b"/") else FILE
    numbers = _number(size), _number(mode) & 0o7777, _number(uid), _number(gid), _number(modified) * _SECOND
    return Header(kind, name, until_nul(link), *numbers)


def read_records(body: bytes) -> dict[bytes, bytes]:
    """Reads the `LENGTH key=value` lines of a pax header. Raises ValueError."""
    records, start = {}, 0
    while start < len(body) and body[start]:
        space = body.index(b" ", start, start + 20)
        end = start + int(body[start:space])
        if not space < end <= len(body):
            raise ValueError("wrong record length")
        key, _, value = body[space + 1 : end - 1].partition(b"=")
        records[key], start = value, end
    return records


def extended(header: Header, records: dict[bytes, bytes]) -> Header:
    """Lays pax records over a header. Raises ValueError."""
    modified = records.get(b"mtime")
    try:
        modified_ns = (
            int(Decimal(modified[:40].decode()).min(2**62).max(-(2**62)) * _SECOND) if modified else None
        )
    except InvalidOperation:
        raise ValueError("wrong time") from None
    return Header(
        header.kind,
        records.get(b"path") or header.name,
        records.get(b"linkpath") or header.link,
        int(records.get(b"size") or header.size),
        header.mode,
        int(records.get(b"uid") or header.uid),
        int(records.get(b"gid") or header.gid),
        header.modified_ns if modified_ns is None else modified_ns,
    )


def until_nul(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _block(header: Header) -> bytes:
    block = _LAYOUT.pack(
        header.name,
        _octal(header.mode, 7),
        _octal(header.uid, 7),
        _octal(header.gid, 7),
        _octal(header.size, 11),
        _octal(header.modified_ns // _SECOND, 11),
        b" " * 8,
        header.kind,
        header.link,
        _USTAR,
        b"",
    )
    return b"%s%06o\0 %s" % (block[: _CHECKSUM.start], sum(block), block[_CHECKSUM.stop :])


def _octal(value: int, digits: int) -> bytes:
    return b"%0*o" % (digits, value if 0 <= value < 8**digits else 0)


def _number(field: bytes) -> int:
    if field[0] & 0x80:  # GNU's base 256
        return int.from_bytes(field, signed=True) if field[0] == 0xFF else int.from_bytes(field[1:])
    return int(until_nul(field).strip() or b"0", 8)


def _record(key: bytes, value: bytes) -> bytes:
    """A record's length counts its own digits."""
    size = len(key) + len(value) + 3
    size += len(str(size + len(str(size))))
    return b"%d %s=%s\n" % (size, key, value)
