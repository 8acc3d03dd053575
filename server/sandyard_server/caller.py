"""Who is asking."""

from dataclasses import dataclass
from enum import IntEnum

DEFAULT_TENANT = "default"


class Role(IntEnum):
    """Each role may do all that the ones before it may."""

    READ_ONLY = 1
    NORMAL = 2
    ADMIN = 3


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: str
    role: Role
    #: A token's id, or `socket` for the owner of the Unix socket.
    identity: str
