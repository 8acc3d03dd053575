"""Enum values as people write them: `running` for SANDBOX_STATE_RUNNING."""

from functools import cache

from google.protobuf.descriptor import EnumDescriptor
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper


@cache
def words(kind: EnumDescriptor) -> dict[int, str]:
    prefix = len(kind.values[0].name) - len("UNSPECIFIED")
    return {value.number: value.name[prefix:].lower() for value in kind.values}


def word(kind: EnumTypeWrapper, value: int) -> str:
    return words(kind.DESCRIPTOR)[value]
