"""A provider does lifecycle only. Everything inside a sandbox goes through its Connection."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sandyard.errors import FailedPrecondition, Unsupported
from sandyard.v1.provider_pb2 import ProviderInfo
from sandyard.v1.sandbox_pb2 import END_REASON_LOST, Ending, ImageConfig, Sandbox, SandboxSpec, SandboxStats
from sandyard_server.providers.connection import Connection
from sandyard_server.store import Store
from sandyard_server.tasks import Tasks

WORKSPACE = "/workspace"


class BackingGone(FailedPrecondition):
    """A start found that the sandbox's files no longer exist."""


@dataclass(frozen=True)
class ProviderContext:
    """What the server gives a provider."""

    #: The name that requests use. One class can serve under several.
    name: str
    #: Label everything with this and `name`, and touch nothing that lacks them.
    server_id: str
    #: A private folder, which exists.
    state_dir: Path
    #: The provider's table in the config file, for it to validate.
    options: Mapping[str, Any]
    store: Store
    tasks: Tasks
    #: Call with the sandbox's id and generation as soon as it is seen to have ended by itself.
    ended: Callable[[str, int, Ending], None]


@dataclass(frozen=True)
class Bind:
    """A folder or file of the server's host, which the server has already checked against policy."""

    source: Path
    target: str
    read_only: bool
    #: The server made it, so the provider may give it to the sandbox's user.
    managed: bool = False


@dataclass(frozen=True)
class Volume:
    """A Docker volume."""

    name: str
    target: str
    read_only: bool
    driver: str = ""
    options: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Launch:
    """One create or start."""

    #: Read only. `enforced.limits` holds the limits to apply, and `generation` the one that begins.
    sandbox: Sandbox
    #: The guest serves only callers that have this. Hand it only the hash.
    token: bytes
    #: Puts a line of progress into the sandbox's log.
    report: Callable[[str], None]
    #: A bind or volume at WORKSPACE replaces the sandbox's own folder.
    binds: list[Bind] = field(default_factory=list)
    volumes: list[Volume] = field(default_factory=list)
    #: A file-system snapshot of this provider to start from, in place of the image.
    snapshot_id: str = ""


@dataclass(frozen=True)
class Placement:
    """What a create or start produced."""

    #: Stored as `Sandbox.provider_ref`.
    ref: str
    #: PATH belongs here if the root needs a special one. None keeps what the record has.
    image_config: ImageConfig | None = None


class Provider(ABC):
    """Registered under the entry-point group `sandyard.providers`.

    The server never runs two lifecycle calls for one sandbox at once. Any call can be cancelled or
    cut off by a killed server, and `delete` then follows, so it must cope with half-made things.
    Failures are raised as the classes in `sandyard.errors`. Every call bounds its own time.
    """

    #: False if a stop discards the files. The server then keeps the workspace in a snapshot.
    keeps_files = True

    def __init__(self, context: ProviderContext) -> None:
        self.context = context

    async def open(self) -> None:  # noqa: B027
        """Runs at server start. A backend that is down is for `describe` to report, not an error."""

    async def close(self) -> None:  # noqa: B027
        """Runs at server shutdown, and leaves the sandboxes running."""

    @abstractmethod
    async def describe(self) -> ProviderInfo:
        """Finds out what works on this host. The server caches the answer."""

    def check(self, spec: SandboxSpec) -> str | None:
        """Says what keeps this provider from a spec, beyond what capabilities express."""
        return None

    @abstractmethod
    async def create(self, launch: Launch) -> Placement:
        """Makes and starts a sandbox.

        Afterwards `connect` works, and WORKSPACE, `/tmp` and the spec's or image's `cwd` exist. WORKSPACE,
        and a `cwd` that had to be made, belong to the sandbox's user.
        """

    async def start(self, launch: Launch) -> Placement:
        """Starts a stopped sandbox again, or raises BackingGone."""
        raise Unsupported(f"provider {self.context.name} cannot start a stopped sandbox")

    async def stop(self, sandbox: Sandbox) -> None:
        """Ends every process and keeps the files. A repeat succeeds."""
        raise Unsupported(f"provider {self.context.name} cannot stop a sandbox")

    @abstractmethod
    async def delete(self, sandbox_id: str) -> None:
        """Ends every process and removes everything. What does not exist is deleted already."""

    @abstractmethod
    async def connect(self, sandbox: Sandbox, token: bytes) -> Connection:
        """Returns the way into a running sandbox, which may be one from before a server restart."""

    @abstractmethod
    async def survey(self) -> Mapping[str, Ending | None]:
        """Lists this server's sandboxes by id: None for one that runs, else how it ended.

        It raises rather than return a list that may be incomplete.
        """

    async def inspect(self, sandbox: Sandbox) -> Ending | None:
        """The same for one sandbox. Override it where there is a cheaper way."""
        return (await self.survey()).get(sandbox.id, self.vanished())

    def vanished(self) -> Ending:
        return Ending(reason=END_REASON_LOST, message=f"provider {self.context.name} no longer has it")

    async def stats(self, sandbox: Sandbox) -> SandboxStats:
        raise Unsupported(f"provider {self.context.name} cannot measure a sandbox")

    async def snapshot(
        self, sandbox: Sandbox, snapshot_id: str, exclude: Sequence[str], *, for_fork: bool = False
    ) -> Sequence[str]:
        """Saves the whole file system, without mounts and `exclude`, and syncs it to disk.

        One that is `for_fork` is deleted at once, and need be only as durable as the copies' own files.
        Returns the paths that it had to skip, each with the reason.
        """
        raise Unsupported(f"provider {self.context.name} cannot snapshot a file system")

    async def delete_snapshot(self, snapshot_id: str) -> None:  # noqa: B027
        """Forgets a snapshot, whole or half made, without harming what was made from it."""
