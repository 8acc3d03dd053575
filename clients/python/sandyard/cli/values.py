"""Reads the values that people type after flags."""

import os
import re
from collections.abc import Iterable

from sandyard.errors import InvalidArgument

_NUMBER = r"(\d{1,15}(?:\.\d*)?|\.\d+)"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_MEBIBYTES = {"": 1, "m": 1, "g": 1 << 10, "t": 1 << 20}


def duration(text: str | None, flag: str) -> float | None:
    """Seconds, from `90`, `500ms`, `10m`, `1h30m` or `2d`."""
    if text is None:
        return None
    compact = text.strip().lower()
    if re.fullmatch(_NUMBER, compact):
        return float(compact)
    part = rf"{_NUMBER} ?(ms|min|[smhdw]) ?"
    if not re.fullmatch(f"(?:{part})+", compact):
        raise InvalidArgument.at(flag, f"{text!r} is not a time such as 90, 10m or 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, compact))


def mebibytes(text: str | None, flag: str) -> int | None:
    """MiB, from `512`, `512m` or `1.5GiB`. As with Docker, every unit is a power of 1,024."""
    if text is None:
        return None
    match = re.fullmatch(rf"{_NUMBER} ?(?:([mgt])i?b?)?", text.strip().lower())
    if not match:
        raise InvalidArgument.at(flag, f"{text!r} is not a size such as 512m or 2g")
    return round(float(match[1]) * _MEBIBYTES[match[2] or ""])


def pairs(items: Iterable[str] | None, flag: str) -> dict[str, str]:
    found = {}
    for item in items or ():
        key, equals, value = item.partition("=")
        if not key or not equals:
            raise InvalidArgument.at(flag, f"{item!r} is not KEY=VALUE")
        found[key] = value
    return found


def variables(items: Iterable[str] | None) -> dict[str, str]:
    """As `pairs`, but a bare NAME takes its value from this process."""
    for item in items or ():
        if "=" not in item and item not in os.environ:
            raise InvalidArgument.at("--env", f"{item!r} is not NAME=VALUE, and is not set here")
    return pairs([item if "=" in item else f"{item}={os.environ[item]}" for item in items or ()], "--env")


def words(items: Iterable[str] | None) -> list[str] | None:
    """The items of a flag that may be repeated, or hold several between commas."""
    if items is None:
        return None
    return [word.strip() for item in items for word in item.split(",") if word.strip()]


def secret_use(text: str) -> dict[str, str]:
    name, *rest = text.split(",")
    settings = pairs(rest, "--secret") if all("=" in item for item in rest) else {"": ""}
    if "=" in name or not settings.keys() <= {"env", "file"}:
        # The text may be a value that was put here by mistake, so it is not repeated.
        raise InvalidArgument.at(
            "--secret", "write NAME[,env=VARIABLE][,file=PATH]; `secret put` stores a value"
        )
    return {"name": name, **settings}
