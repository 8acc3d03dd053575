"""Marks a method as the handler of the RPC that has its name.

A handler is `async def Name(self, request, caller)`. It returns the reply, or yields replies. For a
client stream, `request` is an async iterator. Authentication, errors and heartbeats are the dispatcher's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from google.protobuf.message import Message

from sandyard_server.caller import Role

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    #: The least role that may call. A call that needs more than READ_ONLY is audited.
    role: Role
    #: Sent whenever a reply stream has been quiet for a while.
    heartbeat: Message | None


def rpc(role: Role, *, heartbeat: Message | None = None) -> Callable[[F], F]:
    def mark(handler: F) -> F:
        vars(handler)["rule"] = Rule(role, heartbeat)
        return handler

    return mark
