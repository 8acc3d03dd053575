"""What the parts of the server are handed while it is put together."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar, cast

from sandyard_server.calls import Observer
from sandyard_server.sandboxes import Commands, Sandboxes
from sandyard_server.settings import Settings
from sandyard_server.store import Store
from sandyard_server.tasks import Tasks

T = TypeVar("T")


@dataclass
class App:
    settings: Settings
    state_dir: Path
    store: Store
    tasks: Tasks
    sandboxes: Sandboxes
    commands: Commands
    #: Unwound at shutdown, after calls have ended and before `tasks` are cancelled.
    cleanup: AsyncExitStack
    #: Objects whose methods are marked with `rpc`.
    handlers: list[object] = field(default_factory=list)
    observers: list[Observer] = field(default_factory=list)
    #: Run in order once the sandboxes that survived a restart are adopted, and before calls are taken.
    on_start: list[Callable[[], Awaitable[object]]] = field(default_factory=list)
    _parts: dict[type, object] = field(default_factory=dict)

    def share(self, part: T) -> T:
        """Offers a part to those that are installed later."""
        self._parts[type(part)] = part
        return part

    def part(self, kind: type[T]) -> T:
        return cast(T, self._parts[kind])
