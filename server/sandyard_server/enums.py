"""Enum values as people write them: `running` for SANDBOX_STATE_RUNNING."""

from functools import cache
from typing import Protocol

from google.protobuf.descriptor import EnumDescriptor


class ProtoEnum(Protocol):
    """A generated enum, such as `SandboxState`."""

    @property
    def DESCRIPTOR(self) -> EnumDescriptor: ...  # noqa: N802


@cache
def words(kind: EnumDescriptor) -> dict[int, str]:
    prefix = len(kind.values[0].name) - len("UNSPECIFIED")
    return {value.number: value.name[prefix:].lower() for value in kind.values}


def word(kind: ProtoEnum, value: int) -> str:
    return words(kind.DESCRIPTOR)[value]
