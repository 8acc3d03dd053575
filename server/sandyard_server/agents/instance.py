"""What the server holds for one deployed agent, and how that is stored."""

import asyncio
import contextlib
import dataclasses
import json
import time
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

import structlog
from sqlite_utils import Database

from sandyard.errors import AlreadyExists, DataLoss, InvalidArgument, NotFound, ResourceExhausted
from sandyard.v1 import agent_pb2 as pb
from sandyard.v1.agent_extension_pb2 import AgentConfiguration
from sandyard.v1.agent_message_pb2 import AgentEvent
from sandyard.v1.process_pb2 import Command
from sandyard_server import checks
from sandyard_server.agents import objects
from sandyard_server.agents.a2a.client import is_last, task_id_of
from sandyard_server.agents.extensions.configuration import summary
from sandyard_server.agents.run import Run
from sandyard_server.caller import Caller, Role
from sandyard_server.secrets.vault import Vault
from sandyard_server.store import Store

log = structlog.get_logger()

ID_PREFIX = "ag-"
#: An instance's id is the request id of its own sandbox, and with this that of its set-up's.
SETUP_SUFFIX = ".setup"
MAX_OPEN_CALLS = 1024
_MAX_OPEN_TASKS = 1024


@dataclass(slots=True)
class Runtime:
    """The stored facts that callers do not see."""

    request_id: str = ""
    fingerprint: str = ""
    ready_seconds: float = 0
    #: Counts its starts, and so names its process.
    run: int = 0
    #: The sandbox's generation in which that process was started.
    generation: int = 0
    #: Counts its URL's tokens. Zero means that nobody has asked for one.
    token_epoch: int = 0
    #: Its command installs a daemon and exits.
    detached: bool = False
    uses_gateway: bool = False
    default_model: str = ""
    changelog_area: str = ""
    #: Its folder in the sandbox.
    folder: str = ""


@dataclass(eq=False)
class Instance:
    info: pb.AgentInstance
    runtime: Runtime
    command: Command = field(default_factory=Command)
    configuration: AgentConfiguration = field(default_factory=AgentConfiguration)
    #: Held while its process or its configuration changes.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    #: Set while it is ready.
    run: Run | None = None
    #: Deploys, wakes, restarts or adopts it. Requests wait for this.
    starting: asyncio.Task[None] | None = None
    crashes_in_a_row: int = 0
    open_calls: int = 0
    active_at: float = field(default_factory=time.monotonic)
    #: Tasks last seen running, which keep it from being idle.
    open_tasks: set[str] = field(default_factory=set)
    #: By message id: a digest of the message, and the first thing that came of it.
    sent: OrderedDict[str, tuple[bytes, asyncio.Future[AgentEvent]]] = field(default_factory=OrderedDict)
    #: Its deploy has failed or was cut off, and it is yet to be removed.
    abandoned: bool = False
    gone: bool = False

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def expired(self) -> bool:
        return 0 < self.info.expire_time.ToNanoseconds() <= time.time_ns()

    @property
    def process_id(self) -> str:
        return f"{self.id}.{self.runtime.run}"

    @property
    def caller(self) -> Caller:
        """Who the server acts as on its behalf."""
        return Caller(self.info.tenant, Role.NORMAL, f"agent {self.id}")

    def describe(self, *, card: bool = True) -> pb.AgentInstance:
        info = pb.AgentInstance()
        info.CopyFrom(self.info)
        info.configured.CopyFrom(summary(self.configuration))
        if not card:
            info.card_json = ""
        return info

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        if self.open_calls >= MAX_OPEN_CALLS:
            raise ResourceExhausted(f"instance {self.id} has {MAX_OPEN_CALLS:,} calls open")
        self.open_calls += 1
        try:
            yield
        finally:
            self.open_calls -= 1
            self.active_at = time.monotonic()

    def saw(self, event: AgentEvent) -> None:
        if is_last(event):
            self.open_tasks.discard(task_id_of(event))
        elif len(self.open_tasks) < _MAX_OPEN_TASKS and len(task_id := task_id_of(event)) <= 256:
            self.open_tasks.add(task_id)


class Instances:
    """All instances. A command and a configuration may hold credentials, so they are stored encrypted."""

    def __init__(self, store: Store, vault: Vault, max_count: int) -> None:
        self._store = store
        self._vault = vault
        self._max_count = max_count
        self._by_id: dict[str, Instance] = {}
        self._by_name: dict[tuple[str, str], Instance] = {}

    def __iter__(self) -> Iterator[Instance]:
        return iter(list(self._by_id.values()))

    def by_id(self, instance_id: str) -> Instance | None:
        return self._by_id.get(instance_id)

    def find(self, tenant: str, reference: str, field: str = "instance") -> Instance:
        instance = self._by_id.get(reference) or self._by_name.get((tenant, reference))
        if instance is None or instance.info.tenant != tenant:
            if not checks.text(field, reference, 128):
                raise InvalidArgument.at(field, "is required")
            raise NotFound(f"there is no agent instance `{reference}`; list them to see which exist")
        return instance

    def add(self, instance: Instance) -> None:
        if holder := self._by_name.get((instance.info.tenant, instance.info.name)):
            raise AlreadyExists(f"the name `{instance.info.name}` is taken by {holder.id}")
        if len(self._by_id) >= self._max_count:
            raise ResourceExhausted(
                f"the server is full with {self._max_count:,} agent instances; delete some"
            )
        self._index(instance)

    async def load(self) -> None:
        rows = await self._store.read(lambda db: db.execute("SELECT * FROM agent_instances").fetchall())
        for instance_id, body, runtime, command, configuration in rows:
            instance = Instance(pb.AgentInstance.FromString(body), Runtime(**json.loads(runtime)))
            try:
                instance.command.ParseFromString(self._vault.unseal(command, f"the command of {instance_id}"))
                place = f"the configuration of {instance_id}"
                instance.configuration.ParseFromString(self._vault.unseal(configuration, place))
            except DataLoss as error:
                log.error("cannot read an agent instance", instance=instance_id, error=error.message)
                instance.command.Clear()
                instance.info.state_message = error.message
            self._index(instance)

    async def save(self, instance: Instance) -> None:
        if instance.gone:
            return
        row = [
            instance.id,
            instance.info.SerializeToString(),
            json.dumps(dataclasses.asdict(instance.runtime)),
            self._vault.seal(instance.command.SerializeToString(), f"the command of {instance.id}"),
            self._vault.seal(
                instance.configuration.SerializeToString(), f"the configuration of {instance.id}"
            ),
        ]
        bundles = [
            skill.bundle.object_id for skill in instance.configuration.skills if skill.HasField("bundle")
        ]

        def write(db: Database) -> None:
            db.execute("INSERT OR REPLACE INTO agent_instances VALUES (?, ?, ?, ?, ?)", row)
            objects.hold(db, instance.info.tenant, instance.id, bundles)

        await self._store.write(write)

    async def forget(self, instance: Instance) -> None:
        instance.gone = True
        self._by_id.pop(instance.id, None)
        if self._by_name.get(name := (instance.info.tenant, instance.info.name)) is instance:
            del self._by_name[name]

        def write(db: Database) -> None:
            db.execute("DELETE FROM agent_instances WHERE id = ?", [instance.id])
            objects.hold(db, instance.info.tenant, instance.id, ())

        await self._store.write(write)

    def _index(self, instance: Instance) -> None:
        self._by_id[instance.id] = instance
        if instance.info.name:
            self._by_name[instance.info.tenant, instance.info.name] = instance
