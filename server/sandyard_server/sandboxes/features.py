"""How networks, secrets, mounts, manifests and snapshots take part in a sandbox's life."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from sandyard.v1.provider_pb2 import Capability
from sandyard.v1.sandbox_pb2 import Sandbox
from sandyard.v1.sandbox_service_pb2 import CreateSandboxRequest
from sandyard_server.caller import Caller
from sandyard_server.providers import WORKSPACE, Connection, Launch


@dataclass(slots=True)
class Live:
    """A sandbox that runs. It lasts for one generation, and is made anew after a server restart."""

    #: The current record; read only.
    sandbox: Sandbox
    #: A feature may wrap this while the sandbox comes up.
    connection: Connection
    #: Variables that features give every command. They beat the spec's, and are never stored.
    env: dict[str, str] = field(default_factory=dict)
    #: Absolute paths that snapshots must leave out, such as secrets' files.
    unsaved_paths: set[str] = field(default_factory=set)
    #: Set before the `stopped` hooks run, after which nothing more may be attached to it.
    ended: bool = False

    @property
    def user(self) -> str:
        return self.sandbox.spec.user or self.sandbox.image_config.user

    @property
    def cwd(self) -> str:
        return self.sandbox.spec.cwd or self.sandbox.image_config.cwd or WORKSPACE


class Feature:
    """Hooks run in the order of registration on the way up, and in reverse on the way down.

    Those for one sandbox never overlap. Each must cost next to nothing for a sandbox that does not use
    the feature. An error on the way up fails the create or start, and `stopped` or `deleted` follow.
    """

    async def admit(self, caller: Caller, request: CreateSandboxRequest) -> None:
        """Validates the feature's fields and makes them canonical, in place. Nothing exists yet."""

    def needs(self, request: CreateSandboxRequest) -> Iterable[Capability.ValueType]:
        """What the request implies. A provider that lacks any of it is not chosen."""
        return ()

    async def prepare(self, launch: Launch) -> None:
        """Runs before the provider creates or starts, and may add to the launch."""

    async def recover(self, launch: Launch) -> str | None:
        """Runs when a start finds the files gone. Returning a snapshot's id has the sandbox created anew.

        The feature sets `launch.snapshot_id`, or fills the workspace in `started`, where
        `sandbox.restored_from` then holds that id.
        """
        return None

    async def started(self, live: Live, request: CreateSandboxRequest | None) -> None:
        """Runs once the guest answers, before any command. `request` is given at create only."""

    async def adopted(self, live: Live) -> None:
        """Runs in place of `started` for a sandbox that is found running after a server restart."""

    async def updated(self, live: Live) -> None:
        """Runs after a change to a running sandbox's network policy has been stored."""

    async def stopping(self, live: Live, *, deleting: bool) -> None:
        """Runs before a stop or delete, while the guest still answers. An error leaves it running."""

    async def stayed(self, live: Live) -> None:
        """Runs when such an error has left it running. Puts back what `stopping` took away."""

    async def stopped(self, sandbox: Sandbox, *, force: bool) -> None:
        """Runs when no process is left, for any reason, and may be repeated. Releases what `prepare`,
        `started` or `adopted` took. Unless `force` is set, an error leaves the stop or delete unfinished,
        and it is tried again later.
        """

    async def deleted(self, sandbox: Sandbox) -> None:
        """Runs after `stopped` when the sandbox goes for good, and may be repeated."""
