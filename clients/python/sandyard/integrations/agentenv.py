"""The sandbox provider `sandyard` for AgentEnv, which finds it through its entry point."""

import asyncio
import ipaddress
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import httpx
from agent_env.config import get_config
from agent_env.providers.sandbox_providers.sandbox import (
    NetworkMode,
    NetworkPolicy,
    NetworkPolicyUnsupportedError,
    Sandbox,
)
from agent_env.providers.sandbox_providers.sandbox_provider import (
    SANDBOX_MODE_CONTAINER,
    SandboxNotFoundError,
    SandboxProvider,
    apply_default_attribution,
)

from sandyard._async.process import AsyncProcess
from sandyard._async.sandbox import AsyncSandbox
from sandyard.errors import NotFound, Unsupported
from sandyard.integrations._clients import FRAMEWORK_LABEL, Clients
from sandyard.integrations._output import as_a_shell
from sandyard.integrations._settings import SandboxSettings
from sandyard.v1.network_pb2 import NETWORK_MODE_OPEN
from sandyard.v1.port_pb2 import EXPOSURE_KIND_HTTP, ExposePortRequest, ExposePortResponse

__all__ = ["SandyardProvider", "SandyardSandbox"]

_FRAMEWORK = "agentenv"
_MAX_OUTPUT_BYTES = 256 << 20


class SandyardProvider(SandboxProvider):
    """Takes the keys of `[sandbox.providers.sandyard.config]`: its own, and those of `SandboxSettings`.

    With `limits = false`, the CPU and memory that a deploy asks for are not made limits.
    """

    def __init__(
        self, address: str | None = None, token: str | None = None, limits: bool = True, **settings: Any
    ) -> None:
        self._clients = Clients(address, token)
        self._limits = limits
        self._settings = SandboxSettings.parse(settings, "sandbox.providers.sandyard.config")

    @classmethod
    def supports_network_policy(cls, policy: NetworkPolicy) -> bool:
        """Only the server knows. It refuses a create whose policy it cannot enforce."""
        return True

    async def create_sandbox(
        self,
        *,
        image_name: str,
        port: int,
        env: dict[str, str],
        cpu: float = 1.0,
        memory: int = 8192,
        disk_size_gb: float = 10,
        timeout: int = 7200,
        attribution: Mapping[str, Any] | None = None,
        network_policy: NetworkPolicy | None = None,
    ) -> "SandyardSandbox":
        policy = self.effective_network_policy(network_policy)
        attributed = apply_default_attribution(dict(attribution or {}))
        options = self._settings.options(
            image=image_name,
            use_entrypoint=True,
            env=env,
            ttl=timeout,
            labels={FRAMEWORK_LABEL: _FRAMEWORK, "port": str(port)},
            attribution={key: str(value) for key, value in attributed.items() if value is not None},
            network="allowlist" if policy.restricts_egress else "open",
            allow=[*policy.allow_hosts, *policy.allow_cidrs],
            **({"cpus": cpu, "memory_mib": memory} if self._limits else {}),
        )
        try:
            box = await self._clients.current.create(**options)
        except Unsupported as error:
            if policy.restricts_egress and "egress_allowlist" in error.message:
                raise NetworkPolicyUnsupportedError(error.message) from error
            raise
        async with box:
            sandbox = await self._wrap(box, policy)
            box.owned = False
        return sandbox

    async def get_sandbox(self, sandbox_id: str) -> "SandyardSandbox":
        if (box := await self._clients.find(sandbox_id, _FRAMEWORK)) is None:
            raise SandboxNotFoundError(f"Sandyard has no sandbox {sandbox_id!r} that AgentEnv made")
        return await self._wrap(box, _policy_of(box))

    async def terminate_sandbox(self, sandbox_id: str) -> None:
        if box := await self._clients.find(sandbox_id, _FRAMEWORK):
            await box.delete()

    async def close(self) -> None:
        await self._clients.close()

    async def _wrap(self, box: AsyncSandbox, policy: NetworkPolicy) -> "SandyardSandbox":
        port, rpc = int(box.labels["port"]), self._clients.current.rpc
        # With the same request id, every attach gets the first URL again.
        request = ExposePortRequest(sandbox=box.id, port=port, kind=EXPOSURE_KIND_HTTP, request_id=box.id)
        reply: ExposePortResponse = await rpc.call(rpc.sandboxes.ExposePort, request)
        return SandyardSandbox(box, {port: reply.exposure.url.rstrip("/")}, policy)


class SandyardSandbox(Sandbox):
    type = "sandyard"
    mode = SANDBOX_MODE_CONTAINER
    vnc_url = None

    def __init__(self, box: AsyncSandbox, tunnel_urls: dict[int, str], policy: NetworkPolicy) -> None:
        self.box = box
        self.sandbox_id = box.id
        self.tunnel_urls = tunnel_urls
        self.network_policy = policy

    async def terminate(self) -> None:
        with suppress(NotFound):
            await self.box.delete()

    async def exec(self, *command: str) -> "_Process":
        return _Process(await self.box.spawn(command))

    async def write_file_from_text(self, content: str, destination_path: str) -> None:
        await self.box.write_file(destination_path, content)

    async def write_file_from_object(self, object_url: str, destination_path: str) -> None:
        body = await asyncio.to_thread(lambda: get_config().get_object_store_at(object_url).open(object_url))
        with closing(body):
            await self.box.write_file(destination_path, body)

    async def write_file_from_url(self, url: str, destination_path: str) -> None:
        """This process downloads it, so the sandbox needs no network and no curl."""
        async with (
            httpx.AsyncClient(follow_redirects=True, timeout=120) as web,
            web.stream("GET", url) as reply,
        ):
            await self.box.write_file(destination_path, reply.raise_for_status().aiter_bytes())


class _Process:
    def __init__(self, process: AsyncProcess) -> None:
        self.stdout, self.stderr = _Stream(process, "stdout"), _Stream(process, "stderr")
        self._process = process

    async def wait(self) -> int:
        return as_a_shell(await self._process.wait(max_output_bytes=_MAX_OUTPUT_BYTES))[0]


@dataclass
class _Stream:
    process: AsyncProcess
    name: str

    async def read(self) -> bytes:
        result = await self.process.wait(max_output_bytes=_MAX_OUTPUT_BYTES)
        return result.stdout if self.name == "stdout" else as_a_shell(result)[1]


def _policy_of(box: AsyncSandbox) -> NetworkPolicy:
    if box.info.enforced.network == NETWORK_MODE_OPEN:
        return NetworkPolicy()
    entries = box.info.spec.network.allow
    ranges = tuple(filter(_is_range, entries))
    return NetworkPolicy(NetworkMode.ALLOWLIST, tuple(one for one in entries if one not in ranges), ranges)


def _is_range(entry: str) -> bool:
    try:
        ipaddress.ip_network(entry)
    except ValueError:
        return False
    return "/" in entry
