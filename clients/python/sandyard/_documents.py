"""Reads what people write, in TOML, YAML or JSON, into messages."""

import base64
import codecs
import difflib
import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from sandyard.errors import InvalidArgument

_MAX_BYTES = 64 << 20


def read(path: Path) -> object:
    """The name's ending chooses the format. Numbers with a fraction, and all YAML values, stay text."""
    parsers = {".toml": _toml, ".yaml": _yaml, ".yml": _yaml, ".json": _json}
    if (parse := parsers.get(path.suffix.lower())) is None:
        raise InvalidArgument.at(str(path), "must end in .toml, .yaml, .yml or .json")
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
        if len(raw) > _MAX_BYTES:
            raise ValueError(f"holds over {_MAX_BYTES >> 20} MiB")
        text = raw.decode("utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
        if not text.strip():
            raise ValueError("is empty")
        return parse(re.sub(r"\r+\n?", "\n", text))
    except OSError as error:
        raise InvalidArgument.at(str(path), f"cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InvalidArgument.at(str(path), f"line {line} is not UTF-8; save the file as UTF-8") from None
    except RecursionError:
        raise InvalidArgument.at(str(path), "is nested too deeply") from None
    except ValueError as error:
        raise InvalidArgument.at(str(path), str(error)) from None


def table(where: str, value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise InvalidArgument.at(where, "must be a table of keys and values")
    return dict(value)


def items(where: str, value: object) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise InvalidArgument.at(where, "must be a list")
    return list(value)


def fill(message: Message, where: str, document: object, also: Iterable[str] = ()) -> None:
    """Sets fields by their names. `also` holds keys that the caller has taken out, for suggestions."""
    if isinstance(document, type(message)):
        message.MergeFrom(document)
        return
    message.SetInParent()
    fields: dict[str, Any] = dict(message.DESCRIPTOR.fields_by_name)
    by_key = {field.json_name: field for field in fields.values()} | fields
    for key, value in table(where, document).items():
        if (field := by_key.get(key)) is None:
            known = [*fields, *also]
            close = difflib.get_close_matches(str(key).lower(), known, n=1)
            advice = f"did you mean `{close[0]}`?" if close else f"the keys are {', '.join(known)}"
            raise InvalidArgument.at(f"{where}.{key}", f"is not a known key; {advice}")
        if value is None:
            continue
        if field.containing_oneof and (other := message.WhichOneof(field.containing_oneof.name)):
            raise InvalidArgument.at(where, f"has both `{other}` and `{key}`; keep one")
        _set(message, field, f"{where}.{key}", value)


def _set(message: Message, field: Any, where: str, value: object) -> None:
    current = getattr(message, field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        for key, item in table(where, value).items():
            current[text(where, key)] = text(f"{where}.{key}", item)
    elif field.is_repeated:
        for index, item in enumerate(items(where, value)):
            if field.message_type:
                fill(current.add(), f"{where}[{index}]", item)
            else:
                current.append(_scalar(field, f"{where}[{index}]", item))
    elif field.message_type:
        fill(current, where, value)
    else:
        setattr(message, field.name, _scalar(field, where, value))


def text(where: str, value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | Path):
        raise InvalidArgument.at(where, "must be text; put it in quotes")
    if re.search("[\ud800-\udfff]", str(value)):
        raise InvalidArgument.at(where, "is not valid Unicode")
    return str(value)


def flag(where: str, value: object) -> bool:
    word = str(value).lower()
    if word not in ("true", "yes", "on", "false", "no", "off"):
        raise InvalidArgument.at(where, "must be true or false")
    return word in ("true", "yes", "on")


def _scalar(field: Any, where: str, value: object) -> object:
    if field.type == FieldDescriptor.TYPE_STRING:
        return text(where, value)
    if field.type == FieldDescriptor.TYPE_BOOL:
        return flag(where, value)
    if field.type == FieldDescriptor.TYPE_BYTES:
        try:
            return (
                value
                if isinstance(value, bytes)
                else base64.b64decode("".join(text(where, value).split()), validate=True)
            )
        except ValueError:
            raise InvalidArgument.at(where, "must be base64") from None
    if field.enum_type:
        prefix = field.enum_type.values[0].name.removesuffix("UNSPECIFIED")
        numbers = {item.name.removeprefix(prefix).lower(): item.number for item in field.enum_type.values[1:]}
        word = text(where, value).upper().replace("-", "_").removeprefix(prefix).lower()
        if word not in numbers:
            raise InvalidArgument.at(where, f"must be one of {', '.join(numbers)}")
        return numbers[word]
    if not re.fullmatch(r"[0-9]{1,10}", str(value)) or int(str(value)) >= 2**32:
        raise InvalidArgument.at(where, f"must be a whole number from 0 to {2**32 - 1:,}")
    return int(str(value))


def _toml(source: str) -> object:
    return tomllib.loads(source, parse_float=str)


def _json(source: str) -> object:
    def unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
        _refuse_repeats(key for key, _ in pairs)
        return dict(pairs)

    return json.loads(source, parse_float=str, object_pairs_hook=unique)


def _yaml(source: str) -> object:
    import yaml

    class Loader(yaml.SafeLoader):
        def compose_mapping_node(self, anchor: Any) -> Any:
            node = super().compose_mapping_node(anchor)
            _refuse_repeats(key.value for key, _ in node.value if isinstance(key.value, str))
            return node

    # Otherwise `NO` would be false, `1.10` would be 1.1, and `0755` could not be told from 493.
    Loader.yaml_implicit_resolvers = {
        first: [resolver for resolver in resolvers if resolver[0].endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    try:
        return yaml.load(source, Loader)
    except yaml.MarkedYAMLError as error:
        place = f" (at line {error.problem_mark.line + 1})" if error.problem_mark else ""
        raise ValueError(f"{error.problem}{place}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).partition("\n")[0]) from None


def _refuse_repeats(keys: Iterable[str]) -> None:
    seen = set()
    for key in keys:
        if key in seen:
            raise ValueError(f"the key `{key}` comes twice")
        seen.add(key)
