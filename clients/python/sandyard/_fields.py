"""Turns Python values into protocol fields. A value that does not fit is an InvalidArgument."""

import math
import os
from collections.abc import Iterable
from datetime import timedelta
from functools import cache
from typing import Any, Protocol, TypeVar

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message

from sandyard.errors import InvalidArgument

Seconds = float | timedelta
M = TypeVar("M", bound=Message)

_MAX_DURATION_SECONDS = 315_576_000_000


class ProtoEnum(Protocol):
    def items(self) -> list[tuple[str, Any]]: ...

    def __hash__(self) -> int: ...


def build(kind: type[M], /, **fields: Any) -> M:
    """Makes a message. Fields that are None stay unset."""
    try:
        return kind(**fields)
    except (TypeError, ValueError, OverflowError, AttributeError):
        for name, value in fields.items():
            try:
                kind(**{name: value})
            except UnicodeError:
                raise InvalidArgument.at(name, "is not valid UTF-8") from None
            except (TypeError, ValueError, OverflowError, AttributeError) as error:
                raise InvalidArgument.at(name, f"has the wrong type or is out of range ({error})") from None
        raise


def new_id() -> str:
    return os.urandom(12).hex()


def seconds(value: Seconds, field: str) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(number, int | float) or not 0 <= number <= _MAX_DURATION_SECONDS:
        raise InvalidArgument.at(field, f"must be seconds or a timedelta, finite and not negative: {value!r}")
    return number


def duration(value: Seconds | None, field: str) -> Duration | None:
    if value is None:
        return None
    fraction, whole = math.modf(seconds(value, field))
    return Duration(seconds=int(whole), nanos=min(round(fraction * 1e9), 999_999_999))


def several(value: Any) -> list[Any]:
    """A list, in which a lone string is one item and not its letters."""
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def enum_words(enum: ProtoEnum) -> dict[str, Any]:
    """An enum's values by their short names: `running` for SANDBOX_STATE_RUNNING."""
    (zero, _), *rest = enum.items()
    prefix = zero.removesuffix("UNSPECIFIED")
    return {name.removeprefix(prefix).lower(): number for name, number in rest}


@cache
def enum_word(enum: ProtoEnum, number: int) -> str:
    return next((word for word, value in enum_words(enum).items() if value == number), "unspecified")


def enum_value(enum: ProtoEnum, word: str | int | None, field: str) -> Any:
    if not isinstance(word, str):
        return word
    words = enum_words(enum)
    found = words.get(word.lower().replace("-", "_"), dict(enum.items()).get(word))
    if found is None:
        raise InvalidArgument.at(field, f"{word!r} is not one of {', '.join(words)}")
    return found


def enum_values(enum: ProtoEnum, words: Iterable[str | int] | None, field: str) -> list[Any]:
    return [enum_value(enum, word, field) for word in several(words)]
