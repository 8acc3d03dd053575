"""Named specs from the config file."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor

from sandyard.errors import InvalidArgument
from sandyard.v1.sandbox_pb2 import SandboxSpec
from sandyard_server import checks
from sandyard_server.enums import words
from sandyard_server.sandboxes.validation import check_spec

_MERGED_FIELDS = {"labels", "attribution", "env", "limits"}


class Profiles:
    def __init__(self, tables: Mapping[str, Mapping[str, Any]]) -> None:
        self._specs = {name: _parse(name, table) for name, table in tables.items()}

    def apply(self, spec: SandboxSpec, field: str = "spec.profile") -> None:
        """Fills what `spec` leaves unset from the profile that it names."""
        if not spec.profile:
            return
        checks.name(field, spec.profile)
        if spec.profile not in self._specs:
            known = ", ".join(self._specs) or "none"
            raise InvalidArgument.at(field, f"there is no profile `{spec.profile}`; the server has: {known}")
        merged = SandboxSpec()
        merged.CopyFrom(self._specs[spec.profile])
        for given, _ in spec.ListFields():
            if given.name not in _MERGED_FIELDS:
                merged.ClearField(given.name)  # type: ignore[arg-type]
        merged.MergeFrom(spec)
        spec.CopyFrom(merged)


def _parse(name: str, table: Mapping[str, Any]) -> SandboxSpec:
    try:
        spec = json_format.ParseDict(_as_json(table, SandboxSpec.DESCRIPTOR), SandboxSpec())
        check_spec(spec, checks.YEAR)
    except (json_format.ParseError, InvalidArgument) as error:
        raise InvalidArgument(f"config: profiles.{name}: {str(error).splitlines()[0]}") from None
    return spec


def _as_json(table: Mapping[str, Any], message: Descriptor) -> dict[str, Any]:
    """Lets the operator write `ttl = 600` and `mode = "open"`, which protobuf's JSON form does not."""
    fields = message.fields_by_name
    return {key: _json_value(value, fields[key]) if key in fields else value for key, value in table.items()}


def _json_value(value: Any, field: FieldDescriptor) -> Any:
    if isinstance(value, list):
        return [_json_value(item, field) for item in value]
    if field.enum_type and isinstance(value, str):
        numbers = {word: number for number, word in words(field.enum_type).items()}
        return numbers.get(value.lower().replace("-", "_"), value)
    message = field.message_type
    if message and message.name == "Duration" and isinstance(value, int | float):
        return f"{value:.9f}s"
    if message and isinstance(value, Mapping) and not message.GetOptions().map_entry:
        return _as_json(value, message)
    return value
