"""Where warm sandboxes wait, sorted by everything that a provider has already acted on."""

from collections.abc import Callable

from sandyard.v1.sandbox_pb2 import SANDBOX_STATE_CREATING, Sandbox
from sandyard_server.sandboxes.roster import Entry, Roster

#: Fields that take effect only once a sandbox is up, so a request may differ from the pool in them.
#: Limits are compared as they are in force.
_LATE_FIELDS = (
    *("name", "labels", "attribution", "profile", "provider", "selection", "env", "limits"),
    *("main", "use_entrypoint", "ttl", "idle_timeout", "idle_action", "path_policy"),
)


class Shelves:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._waiting: dict[bytes, list[Entry]] = {}
        self.on_taken: Callable[[Sandbox], None] = lambda _: None

    def put(self, entry: Entry) -> None:
        key = _shape(entry.sandbox)
        self._waiting[key] = [*filter(_waits, self._waiting.get(key, ())), entry]

    def take(self, wanted: Sandbox) -> Entry | None:
        """Hands out a matching sandbox, for good, and gives it the identity of `wanted`."""
        shelf = self._waiting.get(_shape(wanted), []) if self._waiting else []
        for entry in shelf:
            if _waits(entry) and not entry.lock.locked():
                sandbox = entry.draft()
                sandbox.spec.CopyFrom(wanted.spec)
                sandbox.create_time.CopyFrom(wanted.create_time)
                self._roster.check_room(sandbox)
                shelf.remove(entry)
                self.on_taken(entry.sandbox)
                entry.sandbox, entry.warm = sandbox, False
                return entry
        return None


def _waits(entry: Entry) -> bool:
    return entry.state == SANDBOX_STATE_CREATING and entry.live is not None


def _shape(sandbox: Sandbox) -> bytes:
    """Equal for two sandboxes if one can stand in for the other."""
    bare = Sandbox(
        tenant=sandbox.tenant, provider=sandbox.provider, spec=sandbox.spec, enforced=sandbox.enforced
    )
    for name in _LATE_FIELDS:
        bare.spec.ClearField(name)  # type: ignore[arg-type]
    return bare.SerializeToString(deterministic=True)
