"""The lifecycle of instances. Their metadata says whose they are, and nothing else is ever changed."""

import asyncio
import re
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sandyard.errors import FailedPrecondition, ProviderError, SandyardError, Unsupported
from sandyard.v1 import provider_pb2
from sandyard.v1.network_pb2 import NETWORK_MODE_OPEN
from sandyard.v1.provider_pb2 import ProviderInfo
from sandyard.v1.sandbox_pb2 import (
    END_REASON_LOST,
    END_REASON_OUT_OF_MEMORY,
    Ending,
    ImageConfig,
    Sandbox,
    SandboxSpec,
)
from sandyard_server.providers.agent37.api import (
    Api,
    Deleted,
    Gone,
    Instance,
    Listing,
    Logs,
    Nothing,
    OutcomeUnknown,
    Status,
)
from sandyard_server.providers.agent37.commands import PROCESSES
from sandyard_server.providers.agent37.connection import Agent37Connection
from sandyard_server.providers.agent37.options import Agent37Options
from sandyard_server.providers.agent37.shell import TRANSFERS, Shell, quote
from sandyard_server.providers.connection import Connection
from sandyard_server.providers.provider import (
    WORKSPACE,
    BackingGone,
    Launch,
    Placement,
    Provider,
    ProviderContext,
)
from sandyard_server.settings import parse_table

_OWNER, _SANDBOX, _ATTEMPT = "sandyard.owner", "sandyard.sandbox", "sandyard.attempt"
_ENDED = ("stopping", "stopped", "failed", "deleting", "deleted")
_VARIABLE = re.compile(r"[A-Z][A-Z0-9_]*")
_TOOLS = "base64 cp date dd env find grep head realpath setsid stat tail"
_LOG_LINES = 20


class Agent37Provider(Provider):
    def __init__(self, context: ProviderContext) -> None:
        super().__init__(context)
        self._options = parse_table(f"providers.{context.name}", Agent37Options, context.options)
        self._owner = f"{context.server_id}/{context.name}"
        self._api: Api

    async def open(self) -> None:
        self._api = await asyncio.to_thread(Api, self._options)

    async def close(self) -> None:
        await self._api.close()

    async def describe(self) -> ProviderInfo:
        info = ProviderInfo(
            isolation=provider_pb2.ISOLATION_CLASS_REMOTE_SANDBOX,
            capabilities=[
                provider_pb2.CAPABILITY_NO_NETWORK,
                provider_pb2.CAPABILITY_CLEANUP,
                provider_pb2.CAPABILITY_STOP_START,
            ],
        )
        try:
            await self._own_instances()
        except SandyardError as error:
            info.problem = error.message
        info.healthy = not info.problem
        return info

    def check(self, spec: SandboxSpec) -> str | None:
        options, env = self._options, spec.env
        if len(env) > options.max_env_entries:
            return f"env holds {len(env)} variables, and Agent37 takes {options.max_env_entries}"
        for name, value in env.items():
            if not _VARIABLE.fullmatch(name):
                return f"env[{name[:64]}]: Agent37 takes names of A-Z, 0-9 and _ that start with a letter"
            # The vendor's API is JavaScript, which counts UTF-16 units.
            if len(value.encode("utf-16-le")) > 2 * options.max_env_value_length:
                return f"env[{name[:64]}]: Agent37 takes {options.max_env_value_length:,} characters a value"
        if sum(len(f"{name}={value}".encode()) for name, value in env.items()) > options.max_env_bytes:
            return f"env is larger than the {options.max_env_bytes:,} bytes that Agent37 takes"
        return None

    async def create(self, launch: Launch) -> Placement:
        sandbox = launch.sandbox
        launch.report("asking Agent37 for an instance")
        instance = await self._provision(sandbox)
        instance = await self._wait_for("running", instance)
        # An API that predates the field would ignore it.
        if sandbox.enforced.network != NETWORK_MODE_OPEN and instance.network != "deny-all":
            raise Unsupported("Agent37 did not confirm `network: deny-all`, so it lacks no_network")
        # Some templates start with a port that anyone on the internet can reach.
        for public in instance.public_ports or []:
            with suppress(Gone):
                await self._api.call(Nothing, "DELETE", f"/{instance.id}/public-ports/{public.port}")
        return await self._prepare(launch, instance.id, "")

    async def start(self, launch: Launch) -> Placement:
        try:
            instance = await self._own_instance(launch.sandbox)
            if instance.status == "stopping":
                instance = await self._wait_for("stopped", instance)
            await self._command(instance, "start", "running")
        except Gone:
            raise BackingGone("Agent37 no longer has its instance") from None
        return await self._prepare(launch, instance.id, f"[ -d {PROCESSES} ] || exit 0")

    async def stop(self, sandbox: Sandbox) -> None:
        with suppress(Gone):
            instance = await self._own_instance(sandbox)
            if instance.status not in ("stopped", "failed"):
                await self._command(instance, "stop", "stopped")

    async def delete(self, sandbox_id: str) -> None:
        for instance in await self._own_instances():
            if _label(instance, _SANDBOX) == sandbox_id:
                with suppress(Gone):
                    if not (await self._api.call(Deleted, "DELETE", f"/{instance.id}")).deleted:
                        raise ProviderError(f"Agent37 did not delete instance {instance.id}")

    async def connect(self, sandbox: Sandbox, token: bytes) -> Connection:
        return Agent37Connection(Shell(self._api, sandbox.provider_ref))

    async def survey(self) -> Mapping[str, Ending | None]:
        instances = await self._own_instances()
        return {_label(instance, _SANDBOX): self._ending(instance) for instance in instances}

    async def inspect(self, sandbox: Sandbox) -> Ending | None:
        try:
            instance = await self._own_instance(sandbox)
        except Gone:
            return self.vanished()
        if ending := self._ending(instance):
            logs = await self._logs(instance.id)
            ending.message += self._last_words(logs)
            if logs.health and logs.health.oom_suspected:
                ending.reason = END_REASON_OUT_OF_MEMORY
        return ending

    async def _provision(self, sandbox: Sandbox) -> Instance:
        """The API has no idempotency key, so a create whose reply is lost is looked for, never repeated."""
        options, attempt = self._options, secrets.token_hex(12)
        wanted: dict[str, Any] = {
            "name": sandbox.id,
            "template": options.template,
            "type": options.instance_type,
            "resources": options.resources and options.resources.model_dump(exclude_none=True),
            "metadata": {_OWNER: self._owner, _SANDBOX: sandbox.id, _ATTEMPT: attempt},
            "env": dict(sandbox.spec.env),
            "network": None if sandbox.enforced.network == NETWORK_MODE_OPEN else "deny-all",
        }
        body = {key: value for key, value in wanted.items() if value}
        try:
            seconds = options.create_timeout_seconds
            instance = await self._api.call(Instance, "POST", "", body, repeatable=False, seconds=seconds)
            if _label(instance, _ATTEMPT) == attempt:
                return instance
            raise OutcomeUnknown("Agent37's reply describes another instance")
        except OutcomeUnknown as error:
            deadline = time.monotonic() + options.lost_create_seconds
            while True:
                for instance in await self._own_instances():
                    if _label(instance, _ATTEMPT) == attempt:
                        return instance
                if time.monotonic() > deadline or error.details.get("code") == "provisioning_failed":
                    raise
                await asyncio.sleep(1)

    async def _prepare(self, launch: Launch, instance_id: str, guard: str) -> Placement:
        for line in (await self._logs(instance_id)).logs.splitlines()[-_LOG_LINES:]:
            launch.report(f"instance: {self._api.quote(line)}")
        script = f"""{guard}
            for tool in {_TOOLS}; do
              command -v $tool >/dev/null || {{ echo "it has no $tool" >&2; exit 1; }}
            done
            find / -maxdepth 0 -printf '' && rm -rf {PROCESSES} {TRANSFERS} && umask 022 &&
            mkdir -p {PROCESSES} {TRANSFERS} {WORKSPACE} {quote(launch.sandbox.spec.cwd or WORKSPACE)} &&
            chmod 1777 {TRANSFERS} && mkdir -p -m 1777 /tmp && echo "=$PATH" """
        output = await Shell(self._api, instance_id).output(script, repeatable=True)
        if not output and guard:
            raise BackingGone("its instance came back without its files")
        if not re.fullmatch(r"=[^\0\n]{1,8192}\n", output):
            raise FailedPrecondition("the instance's shell gave an unexpected answer")
        return Placement(instance_id, ImageConfig(env={"PATH": output[1:-1]}))

    async def _command(self, instance: Instance, verb: str, wanted: str) -> None:
        seconds = self._options.create_timeout_seconds
        reply = await self._api.call(Status, "POST", f"/{instance.id}/{verb}", seconds=seconds)
        await self._wait_for(wanted, instance.model_copy(update={"status": reply.status}))

    async def _wait_for(self, wanted: str, instance: Instance) -> Instance:
        deadline, pause = time.monotonic() + self._options.create_timeout_seconds, 0.1
        while instance.status != wanted:
            if instance.status in ("failed", "deleting", "deleted") or time.monotonic() > deadline:
                raise ProviderError(self._state(instance) + self._last_words(await self._logs(instance.id)))
            await asyncio.sleep(pause := min(pause * 2, 2))
            instance = await self._api.call(Instance, "GET", f"/{instance.id}")
        return instance

    async def _own_instances(self) -> list[Instance]:
        if not self._options.api_key.get_secret_value():
            raise ProviderError(
                f"it has no key; set providers.{self.context.name}.api_key or AGENT37_API_KEY"
            )
        return [
            instance
            for instance in (await self._api.call(Listing, "GET", "")).data
            if _label(instance, _OWNER) == self._owner and instance.status != "deleted"
        ]

    async def _own_instance(self, sandbox: Sandbox) -> Instance:
        if sandbox.provider_ref:
            instance = await self._api.call(Instance, "GET", f"/{sandbox.provider_ref}")
            labels = _label(instance, _OWNER), _label(instance, _SANDBOX)
            if labels == (self._owner, sandbox.id) and instance.status != "deleted":
                return instance
        raise Gone(f"Agent37 has no instance of this server for {sandbox.id}")

    async def _logs(self, instance_id: str) -> Logs:
        """They only add detail, so their absence is no failure."""
        try:
            return await self._api.call(Logs, "GET", f"/{instance_id}/logs?tail={_LOG_LINES}", seconds=10)
        except SandyardError:
            return Logs(logs="")

    def _ending(self, instance: Instance) -> Ending | None:
        return (
            Ending(reason=END_REASON_LOST, message=self._state(instance))
            if instance.status in _ENDED
            else None
        )

    def _state(self, instance: Instance) -> str:
        reason = instance.status_reason and instance.status_reason.message
        return self._api.quote(
            f"instance {instance.id} is {instance.status}" + (f": {reason}" if reason else "")
        )

    def _last_words(self, logs: Logs) -> str:
        tail = self._api.quote(logs.logs, len(logs.logs)).strip()[-500:]
        return f"; its log ends: {tail}" if tail else ""


def _label(instance: Instance, key: str) -> str:
    return str((instance.metadata or {}).get(key, ""))
