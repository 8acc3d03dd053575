"""A provider with no isolation: a sandbox is a folder, and a guest that runs as the server's own user."""

import asyncio
import json
import os
import shutil
import signal
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sandyard.errors import ProviderError
from sandyard.v1 import provider_pb2
from sandyard.v1.provider_pb2 import ProviderInfo
from sandyard.v1.sandbox_pb2 import END_REASON_LOST, Ending, ImageConfig, Sandbox
from sandyard_server.providers import BackingGone, Launch, Placement, Provider, ProviderContext
from sandyard_server.providers.connection import Connection
from sandyard_server.providers.guest import GuestConnection, guest_binary, token_hash, unix_dialer
from sandyard_server.providers.provider import WORKSPACE
from sandyard_server.settings import Section, parse_table

# Not CLEANUP, since commands can leave files anywhere; and nothing that takes a namespace or a cgroup.
CAPABILITIES = [
    provider_pb2.CAPABILITY_PROCESS_TIMEOUT,
    provider_pb2.CAPABILITY_PTY,
    provider_pb2.CAPABILITY_STDIN,
    provider_pb2.CAPABILITY_SIGNALS,
    provider_pb2.CAPABILITY_STREAMING,
    provider_pb2.CAPABILITY_STOP_START,
    provider_pb2.CAPABILITY_POSIX_FILES,
    provider_pb2.CAPABILITY_FILE_WATCH,
]
_PATIENCE_SECONDS = 30


class Options(Section):
    #: Each sandbox works in a folder of its own below this one.
    folder: Path = Path(WORKSPACE)
    #: Runs requests that say nothing about the network, though they get the host's.
    waive_network: bool = False


class HostProvider(Provider):
    def __init__(self, context: ProviderContext) -> None:
        super().__init__(context)
        self._options = parse_table(f"providers.{context.name}", Options, context.options)
        self._records = context.state_dir / "sandboxes"

    async def open(self) -> None:
        self._records.mkdir(exist_ok=True)

    async def describe(self) -> ProviderInfo:
        info = ProviderInfo(isolation=provider_pb2.ISOLATION_CLASS_HOST_PROCESS, capabilities=CAPABILITIES)
        if self._options.waive_network:
            info.waived.append(provider_pb2.CAPABILITY_NO_NETWORK)
        folder = self._options.folder
        if not hasattr(os, "pidfd_open"):
            info.problem = "it needs Linux"
        elif not (folder.is_absolute() and folder.is_dir() and os.access(folder, os.W_OK)):
            info.problem = f"{folder} must be an absolute path to a folder that the server can write to"
        info.healthy = not info.problem
        return info

    async def create(self, launch: Launch) -> Placement:
        # The record comes first, so that `survey` finds whatever a killed server left.
        (self._records / launch.sandbox.id).mkdir(exist_ok=True)
        return await self._launch(launch)

    async def start(self, launch: Launch) -> Placement:
        if not (self._options.folder / launch.sandbox.id).is_dir():
            raise BackingGone("its folder is gone")
        await self._end(launch.sandbox.id)
        return await self._launch(launch)

    async def stop(self, sandbox: Sandbox) -> None:
        await self._end(sandbox.id)

    async def delete(self, sandbox_id: str) -> None:
        await self._end(sandbox_id)
        for parent in (self._options.folder, self._records):
            try:
                await asyncio.to_thread(_remove, parent / sandbox_id)
            except OSError as error:
                raise ProviderError(f"cannot remove {error.filename}: {error.strerror}") from error

    async def connect(self, sandbox: Sandbox, token: bytes) -> Connection:
        return GuestConnection(unix_dialer(self._records / sandbox.id / "socket"), token)

    async def survey(self) -> Mapping[str, Ending | None]:
        ended = Ending(reason=END_REASON_LOST, message="its guest has ended")
        return await asyncio.to_thread(
            lambda: {name: None if self._pid(name) else ended for name in os.listdir(self._records)}
        )

    async def _launch(self, launch: Launch) -> Placement:
        sandbox = launch.sandbox
        record, workspace = self._records / sandbox.id, self._options.folder / sandbox.id
        (record / "socket").unlink(missing_ok=True)
        arguments = [
            *(str(guest_binary()), "serve", "--token-hash", token_hash(launch.token), "--ready-fd", "3"),
            *("--listen", str(record / "socket"), "--spool", str(record / "spool")),
            *("--make-dir", str(workspace), "--make-dir", sandbox.spec.cwd or str(workspace)),
        ]
        ready, announce = os.pipe()
        with open(ready, "rb", buffering=0) as readiness:
            with open(announce, "wb"):
                descriptors = [
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDWR, 0),
                    (os.POSIX_SPAWN_DUP2, 0, 1),
                    (
                        os.POSIX_SPAWN_OPEN,
                        2,
                        str(record / "log"),
                        os.O_WRONLY | os.O_CREAT | os.O_TRUNC,
                        0o600,
                    ),
                    (os.POSIX_SPAWN_DUP2, announce, 3),
                ]
                # In a session of its own, and unknown to asyncio, it outlives the server.
                pid = os.posix_spawn(arguments[0], arguments, {}, file_actions=descriptors, setsid=True)
            (record / "guest").write_text(json.dumps({"version": 1, "pid": pid, "born": _birth(pid)}))
            self.context.tasks.spawn(_reap(pid), f"reap {sandbox.id}")
            if not (await _readable(ready, _PATIENCE_SECONDS) and readiness.read(1)):
                raise ProviderError(f"the guest did not start: {(record / 'log').read_text()[:500]}")
        path = os.environ.get("PATH", os.defpath)
        return Placement(str(pid), ImageConfig(cwd=str(workspace), env={"PATH": path}))

    def _pid(self, sandbox_id: str) -> int | None:
        """The guest's, if it runs. The time of birth tells it from a later process with its number."""
        try:
            guest = json.loads((self._records / sandbox_id / "guest").read_text())
        except (FileNotFoundError, ValueError):
            return None
        return int(guest["pid"]) if guest["born"] and _birth(guest["pid"]) == guest["born"] else None

    async def _end(self, sandbox_id: str) -> None:
        """On SIGTERM the guest kills its descendants, and then ends."""
        if (pid := self._pid(sandbox_id)) is None:
            return
        with suppress(ProcessLookupError), open(os.pidfd_open(pid), "rb", buffering=0) as process:
            signal.pidfd_send_signal(process.fileno(), signal.SIGTERM)
            signal.pidfd_send_signal(process.fileno(), signal.SIGCONT)
            if not await _readable(process.fileno(), _PATIENCE_SECONDS):
                raise ProviderError(f"the guest, process {pid}, does not end")


def _birth(pid: int) -> str | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None if fields[0] == "Z" else f"{boot}/{fields[19]}"


async def _readable(descriptor: int, seconds: float | None) -> bool:
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, event.set)
    try:
        return await asyncio.wait_for(event.wait(), seconds)
    except TimeoutError:
        return False
    finally:
        loop.remove_reader(descriptor)


async def _reap(pid: int) -> None:
    with open(os.pidfd_open(pid), "rb", buffering=0) as process:
        await _readable(process.fileno(), None)
    os.waitpid(pid, 0)


def _remove(folder: Path) -> None:
    if not folder.exists():
        return
    # Package managers leave folders that their owner cannot write to.
    folder.chmod(0o700)
    for parent, children, _ in os.walk(folder):
        for child in children:
            if not (path := Path(parent, child)).is_symlink():
                path.chmod(0o700)
    shutil.rmtree(folder)
