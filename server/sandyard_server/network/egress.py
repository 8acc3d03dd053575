"""Gives a proxy to each sandbox that needs one. One with no network costs nothing."""

from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from functools import partial

from sandyard.errors import GuestError, NotFound, SandyardError
from sandyard.v1 import network_pb2, provider_pb2
from sandyard.v1.sandbox_pb2 import Sandbox
from sandyard.v1.sandbox_service_pb2 import CreateSandboxRequest
from sandyard_server.caller import Caller
from sandyard_server.network.dialer import Dialer
from sandyard_server.network.loopback import LoopbackProxy, loopback_proxy
from sandyard_server.network.outlet import Outlet
from sandyard_server.network.policy import Policy, canonicalize
from sandyard_server.network.routes import Routes, Service
from sandyard_server.network.services import Gateway, Handler, SandboxHandler
from sandyard_server.network.trust import Authority
from sandyard_server.sandboxes.features import Feature, Live
from sandyard_server.secrets.delivery import Report, SecretDelivery
from sandyard_server.store import Store

_RESERVED_DOMAIN = "sandyard.internal"
#: A grant of no service. It marks a sandbox that has lost its network: its proxy stays, so that
#: programs which hold the variables are still told at once, and the log still names their hosts.
_PROXY_KEPT = ""


class Egress(Feature):
    def __init__(
        self, dialer: Dialer, authority: Authority, delivery: SecretDelivery, store: Store, report: Report
    ) -> None:
        self.dialer = dialer
        self.tally = dialer.tally
        self._authority = authority
        self._delivery = delivery
        self._store = store
        self._report = report
        self._outlets: dict[str, Outlet] = {}
        self._services: dict[str, Service] = {}
        self._grants: dict[str, set[str]] = {}

    async def open(self) -> None:
        rows = await self._store.read(lambda db: db.execute("SELECT * FROM egress_grants").fetchall())
        for sandbox_id, name in rows:
            self._grants.setdefault(sandbox_id, set()).add(name)

    async def close(self) -> None:
        while self._outlets:
            await self._outlets.popitem()[1].close()
        self.dialer.close()

    def loopback_proxy(self, port: int = 0) -> AbstractAsyncContextManager[LoopbackProxy]:
        return loopback_proxy(self.dialer, self._authority, port)

    def offer_handler(self, name: str, handler: SandboxHandler) -> str:
        """Returns the URL at which sandboxes that are granted `name` reach the handler."""
        self._services[name] = Handler(handler, self._sandbox)
        return f"http://{name}.{_RESERVED_DOMAIN}"

    def offer_gateway(self, name: str, url: str, key: bytes) -> tuple[str, str]:
        """Returns the URL that stands for `url` inside, and the placeholder that stands for `key`."""
        gateway = self._services[name] = Gateway(self.dialer, name, url, key)
        return f"http://{name}.{_RESERVED_DOMAIN}", gateway.credentials[0].placeholder.decode()

    async def grant(self, live: Live, name: str) -> None:
        """Lets a sandbox reach an offered service whatever its policy. A repeat is harmless."""
        if name not in self._services:
            raise NotFound(f"the server offers no service `{name}`")
        await self._remember(live.sandbox.id, name)
        try:
            await self._apply(live)
        except SandyardError:
            await self._forget(live.sandbox.id, name)
            raise

    async def withdraw(self, sandbox_id: str, name: str) -> None:
        if name in self._grants.get(sandbox_id, ()):
            await self._remember(sandbox_id, _PROXY_KEPT)
            await self._forget(sandbox_id, name)
            if (outlet := self._outlets.get(sandbox_id)) and not outlet.live.ended:
                await self._apply(outlet.live)

    async def admit(self, caller: Caller, request: CreateSandboxRequest) -> None:
        canonicalize("spec.network", request.spec.network)

    def needs(self, request: CreateSandboxRequest) -> Iterable[provider_pb2.Capability.ValueType]:
        return {
            network_pb2.NETWORK_MODE_NONE: [provider_pb2.CAPABILITY_NO_NETWORK],
            network_pb2.NETWORK_MODE_ALLOWLIST: [provider_pb2.CAPABILITY_EGRESS_ALLOWLIST],
        }.get(request.spec.network.mode, [])

    async def started(self, live: Live, request: CreateSandboxRequest | None) -> None:
        if self._needs_proxy(live.sandbox):
            await self._apply(live)

    async def adopted(self, live: Live) -> None:
        try:
            await self.started(live, None)
        except GuestError:
            raise
        except SandyardError as error:
            self._report(live.sandbox.id, "egress_limited", error.message)

    async def updated(self, live: Live) -> None:
        needed = self._needs_proxy(live.sandbox)
        if needed or live.sandbox.id in self._outlets:
            try:
                await self._apply(live)
            finally:
                if not needed:
                    await self._remember(live.sandbox.id, _PROXY_KEPT)

    async def stopped(self, sandbox: Sandbox, *, force: bool) -> None:
        if outlet := self._outlets.pop(sandbox.id, None):
            await outlet.close()

    async def deleted(self, sandbox: Sandbox) -> None:
        for name in list(self._grants.get(sandbox.id, ())):
            await self._forget(sandbox.id, name)

    def _needs_proxy(self, sandbox: Sandbox) -> bool:
        """A sandbox whose provider enforces no policy has a network of its own."""
        enforced = provider_pb2.CAPABILITY_EGRESS_ALLOWLIST in sandbox.enforced.capabilities
        policy = sandbox.spec.network
        return (
            (enforced and (policy.mode == network_pb2.NETWORK_MODE_OPEN or bool(policy.allow)))
            or any(use.bound for use in sandbox.spec.secrets)
            or bool(self._grants.get(sandbox.id))
        )

    async def _apply(self, live: Live) -> None:
        sandbox_id = live.sandbox.id
        if live.ended:
            raise GuestError("the sandbox ended while its network was being set up")
        stale = outlet = self._outlets.get(sandbox_id)
        if outlet is None or outlet.live is not live:
            credentials = partial(self._delivery.credentials, sandbox_id)
            routes = Routes(self.dialer, Policy(network_pb2.NetworkPolicy()), sandbox_id, credentials)
            outlet = Outlet(live, routes, self._authority, partial(self._report, sandbox_id))
            self._outlets[sandbox_id] = outlet
            if stale:
                await stale.close()
        granted = self._grants.get(sandbox_id, set()) & self._services.keys()
        await outlet.apply({f"{name}.{_RESERVED_DOMAIN}": self._services[name] for name in granted})

    def _sandbox(self, sandbox_id: str) -> Sandbox:
        if outlet := self._outlets.get(sandbox_id):
            return outlet.live.sandbox
        raise NotFound(f"sandbox {sandbox_id} has ended")

    async def _remember(self, sandbox_id: str, name: str) -> None:
        if name not in self._grants.get(sandbox_id, ()):
            query = "INSERT OR IGNORE INTO egress_grants VALUES (?, ?)"
            await self._store.write(lambda db: db.execute(query, [sandbox_id, name]).rowcount)
            self._grants.setdefault(sandbox_id, set()).add(name)

    async def _forget(self, sandbox_id: str, name: str) -> None:
        query = "DELETE FROM egress_grants WHERE sandbox_id = ? AND service = ?"
        await self._store.write(lambda db: db.execute(query, [sandbox_id, name]).rowcount)
        if remaining := self._grants.pop(sandbox_id, set()) - {name}:
            self._grants[sandbox_id] = remaining
