"""JSON from an agent: parsed with bounds, read with type checks, and carried in protobuf values."""

import json
import math
from typing import Any, NoReturn, TypeVar

from google.protobuf.struct_pb2 import Struct, Value

from sandyard.errors import AgentError, InvalidArgument

Json = dict[str, Any]
T = TypeVar("T")

#: A level of JSON is three of protobuf, whose parsers stop at 100.
MAX_DEPTH = 24
_EXACT_INTEGERS = 2**53
_TYPE_NAMES: dict[type, str] = {str: "text", list: "a list", dict: "an object", bool: "true or false"}


def malformed(problem: str) -> AgentError:
    return AgentError(f"the agent's reply is malformed: {problem}", problem="bad_reply")


def parse(data: bytes) -> Any:
    """Raises ValueError for anything that is not JSON."""
    try:
        return json.loads(data, parse_constant=_refuse_constant)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def valid_text(text: str) -> str:
    """JSON can hold half a surrogate pair, which protobuf refuses."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def member(holder: Any, key: str, kind: type[T]) -> T:
    """Reads `holder[key]`. Missing and null give the type's empty value."""
    if not isinstance(holder, dict):
        raise malformed(f"what should hold `{key}` is not an object")
    value = holder.get(key)
    if value is None:
        return kind()
    if not isinstance(value, kind):
        raise malformed(f"`{key}` is not {_TYPE_NAMES.get(kind, 'a number')}")
    return value


def text(holder: Any, key: str) -> str:
    return valid_text(member(holder, key, str))


def lenient(holder: Any, key: str, kind: type[T]) -> T:
    """Like `member`, but a value of the wrong type is taken as missing."""
    value = holder.get(key) if isinstance(holder, dict) else None
    return value if isinstance(value, kind) else kind()


def fill_value(target: Value, value: Any, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise malformed(f"its data is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict):
        target.struct_value.SetInParent()
        fill_struct(target.struct_value, value, depth)
    elif isinstance(value, list):
        target.list_value.SetInParent()
        for item in value:
            fill_value(target.list_value.values.add(), item, depth + 1)
    elif isinstance(value, str):
        target.string_value = valid_text(value)
    elif isinstance(value, bool):
        target.bool_value = value
    elif value is None:
        target.null_value = "NULL_VALUE"  # type: ignore[assignment]
    elif isinstance(value, int) and abs(value) > _EXACT_INTEGERS:
        # A double would change its digits.
        target.string_value = str(value)
    elif math.isfinite(value):
        target.number_value = value
    else:
        raise malformed("its data holds a number that is out of range")


def fill_struct(target: Struct, value: Json, depth: int = 0) -> None:
    for key, item in value.items():
        fill_value(target.fields[valid_text(key)], item, depth + 1)


def from_value(field: str, value: Value, depth: int = 0) -> Any:
    """Whole numbers become integers again, as strictly typed agents need."""
    if depth > MAX_DEPTH:
        raise InvalidArgument.at(field, f"is nested more than {MAX_DEPTH} deep")
    match value.WhichOneof("kind"):
        case "struct_value":
            return from_struct(field, value.struct_value, depth)
        case "list_value":
            return [from_value(field, item, depth + 1) for item in value.list_value.values]
        case "string_value":
            return value.string_value
        case "bool_value":
            return value.bool_value
        case "number_value":
            number = value.number_value
            if not math.isfinite(number):
                raise InvalidArgument.at(field, "holds a number that JSON cannot express")
            return int(number) if number.is_integer() and abs(number) <= _EXACT_INTEGERS else number
    return None


def from_struct(field: str, value: Struct, depth: int = 0) -> Json:
    return {key: from_value(field, value.fields[key], depth + 1) for key in sorted(value.fields)}
