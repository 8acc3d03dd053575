"""A running sandbox's proxy, with the listeners, files and variables that lead to it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial

from sandyard.errors import GuestError, SandyardError
from sandyard_server.addresses import PROXY_INSIDE
from sandyard_server.network import direct, environment
from sandyard_server.network.events import EventLimiter
from sandyard_server.network.policy import Policy
from sandyard_server.network.proxy import Proxy
from sandyard_server.network.routes import Routes, Service
from sandyard_server.network.trust import Authority
from sandyard_server.providers.connection import Listener
from sandyard_server.sandboxes.features import Live

_SET_UP_SECONDS = 30
_OWN_LOOPBACK = "localhost,127.0.0.1,0.0.0.0,::1"


class Outlet:
    def __init__(
        self, live: Live, routes: Routes, authority: Authority, report: Callable[[str, str], None]
    ) -> None:
        self.live = live
        self._routes = routes
        self._authority = authority
        self._report = report
        self._events = EventLimiter(report)
        self._proxy = Proxy(routes, authority, self._events)
        self._lock = asyncio.Lock()
        self._listening = False
        self._trusting = False
        self._doors: dict[direct.Door, Listener] = {}
        self._addresses: dict[str, str] = {}

    async def apply(self, services: Mapping[str, Service]) -> None:
        """Brings everything in line with the sandbox's record. The policy holds even if this raises."""
        self._routes.policy = Policy(self.live.sandbox.spec.network)
        self._routes.services = dict(services)
        await self._proxy.enforce()
        async with self._lock, self._in_time():
            await self._open_proxy()
            await self._open_doors()
            await self._add_certificates()

    async def close(self) -> None:
        """The listeners go with the sandbox's connection."""
        await self._proxy.close()
        self._events.flush()

    @asynccontextmanager
    async def _in_time(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_SET_UP_SECONDS):
                yield
        except TimeoutError:
            raise GuestError("the sandbox took too long to set up its network") from None

    async def _open_proxy(self) -> None:
        host, port = PROXY_INSIDE
        if not self._listening:
            await self.live.connection.listen(host, port, self._proxy.serve)
            self._listening = True
        self.live.env.update(environment.proxy_variables(f"http://{host}:{port}", _OWN_LOOPBACK))
        policy = self._routes.policy
        if policy.open or policy.ranges or any(name.startswith("*") for name in policy.hosts):
            # /etc/hosts cannot cover these. Only set then, since some releases of Node warn about it.
            self.live.env["NODE_USE_ENV_PROXY"] = "1"

    async def _add_certificates(self) -> None:
        roots = self._routes.dialer.roots
        intercepts = any(use.bound for use in self.live.sandbox.spec.secrets)
        if not self._trusting and (intercepts or roots.extra):
            own = await asyncio.to_thread(lambda: self._authority.certificate) if intercepts else b""
            connection = self.live.connection
            self.live.env.update(await environment.install_certificates(connection, roots, roots.extra + own))
            self._trusting = True

    async def _open_doors(self) -> None:
        plan = direct.Plan()
        if not self.live.sandbox.spec.network.proxy_only:
            plan = direct.plan(self._routes.policy, self._routes.services)
        if plan.left_out:
            self._fall_short(
                ", ".join(plan.left_out[:8]), f"more than {direct.MAX_LISTENERS} ports are needed"
            )
        for door in self._doors.keys() - plan.doors:
            await self._doors.pop(door).close()
        for door in plan.doors - self._doors.keys():
            serve = partial(self._proxy.serve_direct, door.host, door.port)
            async with self._optional(f"{door.host or 'hosts on port'} {door.port}"):
                self._doors[door] = await self.live.connection.listen(door.address, door.port, serve)
        if plan.addresses != self._addresses:
            async with self._optional("the allowed hosts"):
                await environment.install_hosts(self.live.connection, plan.addresses)
                self._addresses = plan.addresses

    @asynccontextmanager
    async def _optional(self, hosts: str) -> AsyncIterator[None]:
        """The workload may hold the port, or have locked /etc/hosts. The proxy works all the same."""
        try:
            yield
        except GuestError:
            raise
        except SandyardError as error:
            self._fall_short(hosts, error.message)

    def _fall_short(self, hosts: str, why: str) -> None:
        self._report("egress_limited", f"only programs that obey proxy variables can reach {hosts}: {why}")
