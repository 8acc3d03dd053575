"""Where warm sandboxes wait, sorted by everything that a provider has already acted on."""

from collections import deque
from collections.abc import Callable

from sandyard.v1.sandbox_pb2 import SANDBOX_STATE_CREATING, Sandbox
from sandyard_server.sandboxes.roster import Entry, Roster

#: Fields that take effect only once a sandbox is up, so a request may differ from the pool in them.
_LATE_FIELDS = (
    *("name", "labels", "attribution", "profile", "provider", "selection", "env", "limits"),
    *("main", "use_entrypoint", "ttl", "idle_timeout", "idle_action", "path_policy"),
)


def shape(sandbox: Sandbox) -> bytes:
    """Equal for two sandboxes if one can stand in for the other."""
    bare = Sandbox(
        tenant=sandbox.tenant, provider=sandbox.provider, spec=sandbox.spec, enforced=sandbox.enforced
    )
    for name in _LATE_FIELDS:
        bare.spec.ClearField(name)  # type: ignore[arg-type]
    return bare.SerializeToString(deterministic=True)


class Shelves:
    def __init__(self) -> None:
        self._waiting: dict[bytes, deque[Entry]] = {}
        self.on_taken: Callable[[Sandbox], None] = lambda _: None

    def put(self, entry: Entry) -> None:
        self._waiting.setdefault(shape(entry.sandbox), deque()).append(entry)

    def remove(self, entry: Entry) -> None:
        key = shape(entry.sandbox)
        if shelf := deque(other for other in self._waiting.pop(key, ()) if other is not entry):
            self._waiting[key] = shelf

    def take(self, wanted: Sandbox, roster: Roster) -> Entry | None:
        """Hands out a matching sandbox, for good, and gives it the identity of `wanted`."""
        shelf = self._waiting.get(shape(wanted), ()) if self._waiting else ()
        for entry in shelf:
            if entry.state == SANDBOX_STATE_CREATING and entry.live and not entry.lock.locked():
                sandbox = entry.draft()
                sandbox.spec.CopyFrom(wanted.spec)
                sandbox.create_time.CopyFrom(wanted.create_time)
                roster.check_room(sandbox)
                self.remove(entry)
                self.on_taken(entry.sandbox)
                entry.sandbox, entry.warm = sandbox, False
                return entry
        return None
