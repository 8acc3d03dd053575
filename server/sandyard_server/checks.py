"""Checks of request fields. Each raises InvalidArgument naming the field, and never quotes a value."""

import re
from collections.abc import Mapping, Sized

from google.protobuf.duration_pb2 import Duration

from sandyard.errors import InvalidArgument
from sandyard_server.enums import ProtoEnum

KIB = 1 << 10
MIB = 1 << 20
YEAR = 365 * 24 * 3600
MAX_PATH = 4095
#: The kernel's limit on one argument or variable.
MAX_ARGUMENT = 128 * KIB - 1

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_USER = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.$@-]{0,63}(:[A-Za-z0-9_][A-Za-z0-9_.$@-]{0,63})?")
_MAX_ID = 2**32 - 2


def text(field: str, value: str, limit: int) -> int:
    """Returns the size in bytes."""
    size = len(value) if value.isascii() else len(value.encode())
    if size > limit:
        raise InvalidArgument.at(field, f"holds {size:,} bytes; the limit is {limit:,}")
    if "\0" in value:
        raise InvalidArgument.at(field, "holds a NUL byte")
    return size


def count(field: str, items: Sized, limit: int, unit: str = "items") -> None:
    if len(items) > limit:
        raise InvalidArgument.at(field, f"holds {len(items):,} {unit}; the limit is {limit:,}")


def between(field: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise InvalidArgument.at(field, f"is {value:,}; it must be from {low:,} to {high:,}")


def name(field: str, value: str, limit: int = 128) -> None:
    if not value:
        raise InvalidArgument.at(field, "is required")
    text(field, value, limit)
    if not _NAME.fullmatch(value):
        raise InvalidArgument.at(
            field, "must start with a letter or digit, and hold only letters, digits, '.', '_' and '-'"
        )


def user(field: str, value: str) -> None:
    """Empty is allowed."""
    if not value:
        return
    if not _USER.fullmatch(value):
        raise InvalidArgument.at(field, "must be `user` or `user:group`, each a name or a number")
    if any(part.isdigit() and int(part) > _MAX_ID for part in value.split(":")):
        raise InvalidArgument.at(field, f"ids go up to {_MAX_ID:,}")


def enum(field: str, value: int, kind: ProtoEnum) -> None:
    if value not in kind.DESCRIPTOR.values_by_number:
        raise InvalidArgument.at(field, f"{value} is not a {kind.DESCRIPTOR.name} that this server knows")


def seconds(field: str, value: Duration, limit: float = YEAR, *, allow_zero: bool = False) -> float:
    total = value.seconds + value.nanos / 1e9
    mixed_signs = value.seconds * value.nanos < 0 or abs(value.nanos) >= 10**9
    if mixed_signs or total < 0 or total > limit or (total == 0 and not allow_zero):
        low = "zero or more" if allow_zero else "more than zero"
        raise InvalidArgument.at(field, f"must be {low}, and at most {limit:,g} seconds")
    return total


def environment(field: str, env: Mapping[str, str]) -> None:
    count(field, env, 1024, "variables")
    total = 0
    for key, value in env.items():
        if not key or "=" in key:
            raise InvalidArgument.at(field, "a variable's name must not be empty or hold '='")
        size = text(f"{field} (a name)", key, 1024) + 1
        total += size + text(f"{field}[{key[:64]}]", value, MAX_ARGUMENT - size)
    if total > 512 * KIB:
        raise InvalidArgument.at(field, f"holds {total:,} bytes; the limit is {512 * KIB:,}")


def labels(field: str, values: Mapping[str, str]) -> None:
    count(field, values, 64)
    for key, value in values.items():
        if not key:
            raise InvalidArgument.at(field, "a key must not be empty")
        text(f"{field} (a key)", key, 256)
        text(f"{field}[{key[:64]}]", value, 4096)


def page_size(value: int) -> int:
    between("page_size", value, 0, 1000)
    return value or 100


def page_position(token: str) -> int | None:
    """Reads a page token that holds a number."""
    if not token:
        return None
    if not (token.isascii() and token.isdigit() and len(token) <= 18):
        raise InvalidArgument.at("page_token", "is not one that this server gave out")
    return int(token)
