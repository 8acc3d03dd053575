"""Completes a caller's command with its sandbox's defaults."""

import hashlib
import posixpath
from contextlib import aclosing

from sandyard.errors import GuestError, Unsupported
from sandyard.v1 import provider_pb2
from sandyard.v1.process_pb2 import Command, ProcessEvent
from sandyard.v1.provider_pb2 import Capability
from sandyard.v1.sandbox_pb2 import Sandbox
from sandyard_server.enums import word
from sandyard_server.providers.connection import Reading, Start, is_root
from sandyard_server.sandboxes.features import Live

MAIN = "main"
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def require(sandbox: Sandbox, capability: Capability.ValueType) -> None:
    if capability not in sandbox.enforced.capabilities:
        name = word(Capability, capability)
        raise Unsupported(f"provider {sandbox.provider} lacks {name}, which this call needs", capability=name)


def plan(
    live: Live, process_id: str, command: Command, stdin: bytes = b"", keep_stdin_open: bool = False
) -> Start:
    """Refuses a command that asks for what the provider does not enforce."""
    sandbox = live.sandbox
    if command.HasField("timeout"):
        require(sandbox, provider_pb2.CAPABILITY_PROCESS_TIMEOUT)
    if command.HasField("terminal"):
        require(sandbox, provider_pb2.CAPABILITY_PTY)
    if keep_stdin_open:
        require(sandbox, provider_pb2.CAPABILITY_STDIN)
    if not is_root(command.user) and command.user != live.user:
        require(sandbox, provider_pb2.CAPABILITY_MULTIPLE_USERS)

    whole = Command(env={"PATH": _DEFAULT_PATH})
    for layer in (sandbox.image_config.env, sandbox.spec.env, live.env):
        if layer:
            whole.env.update(layer)
    whole.MergeFrom(command)
    if command.shell:
        whole.argv[:] = ["/bin/sh", "-c", command.shell]
        whole.shell = ""
    whole.cwd = posixpath.join(live.cwd, command.cwd) if command.cwd else live.cwd
    whole.user = command.user or live.user
    fingerprint = hashlib.blake2b(command.SerializeToString(deterministic=True), digest_size=16).digest()
    return Start(process_id, whole, fingerprint, stdin, keep_stdin_open)


async def start_in_background(live: Live, start: Start) -> list[ProcessEvent]:
    """Returns the `started` event, followed by the `result` if the command could not start."""
    require(live.sandbox, provider_pb2.CAPABILITY_STREAMING)
    seen = []
    async with aclosing(live.connection.exec(start, Reading(back_pressure=False))) as events:
        async for event in events:
            if event.HasField("started"):
                event.started.generation = live.sandbox.generation
                seen.append(event)
            if event.started.pid:
                return seen
            if event.HasField("result"):
                return [*seen, event]
    raise GuestError("the command's stream ended without a result")
