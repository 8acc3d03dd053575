"""Loads the enabled providers through their entry points, and remembers what each said it can do."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import structlog

from sandyard.errors import InvalidArgument, ProviderError, SandyardError
from sandyard.v1.provider_pb2 import CAPABILITY_OUTPUT_REDACTION, ProviderInfo
from sandyard.v1.sandbox_pb2 import Ending
from sandyard_server import checks
from sandyard_server.providers.provider import Provider, ProviderContext
from sandyard_server.store import Store
from sandyard_server.tasks import Tasks, wait_for_result

log = structlog.get_logger()

ENTRY_POINT_GROUP = "sandyard.providers"
#: How long a verdict of "unhealthy" stands before the provider is tried again.
_UNHEALTHY_FOR = 2.0
_DESCRIBE_TIMEOUT = 120


class Providers:
    """The enabled providers, in the operator's order of preference."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._providers: dict[str, Provider] = {}
        self._verdicts: dict[str, tuple[float, ProviderInfo]] = {}
        self._trials: dict[str, asyncio.Task[ProviderInfo]] = {}
        #: Told when a provider sees a sandbox end by itself.
        self.on_ended: Callable[[str, int, Ending], None] = lambda *_: None

    async def open(self, tables: Mapping[str, Mapping[str, Any]], state_dir: Path, store: Store) -> None:
        """A table's `type` names its entry point, which is otherwise the table's own name."""
        installed = {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}
        checks.count("providers", tables, 32)
        for name, table in tables.items():
            checks.name("providers (a name)", name, 32)
            options = dict(table)
            kind = options.pop("type", name)
            if str(options.pop("enabled", True)).lower() in ("false", "0"):
                continue
            if kind not in installed:
                known = ", ".join(sorted(installed))
                raise InvalidArgument.at(
                    f"providers.{name}", f"no provider `{kind}` is installed; there are {known}"
                )
            try:
                provider_class = installed[kind].load()
            except ImportError as error:
                problem = f"cannot be loaded ({error}); install its dependencies, such as `sandyard[{kind}]`"
                raise InvalidArgument.at(f"providers.{name}", problem) from error
            folder = state_dir / "providers" / name
            await asyncio.to_thread(folder.mkdir, mode=0o700, parents=True, exist_ok=True)
            context = ProviderContext(name, store.server_id, folder, options, store, self._tasks, self._ended)
            provider = provider_class(context)
            await provider.open()
            self._providers[name] = provider

    async def close(self) -> None:
        for provider in self._providers.values():
            await provider.close()

    def __iter__(self) -> Iterator[str]:
        return iter(self._providers)

    def __contains__(self, name: str) -> bool:
        return name in self._providers

    def __getitem__(self, name: str) -> Provider:
        if name not in self._providers:
            raise ProviderError(f"provider {name} is no longer enabled; put it back into the server's config")
        return self._providers[name]

    async def describe(self, name: str, max_age: float = math.inf) -> ProviderInfo:
        if verdict := self._verdicts.get(name):
            found_at, info = verdict
            if time.monotonic() - found_at < (max_age if info.healthy else _UNHEALTHY_FOR):
                return info
        if name not in self._trials or self._trials[name].done():
            self._trials[name] = self._tasks.spawn(self._try(name), f"describe {name}")
        return await wait_for_result(self._trials[name])

    async def describe_all(self) -> list[ProviderInfo]:
        return list(await asyncio.gather(*(self.describe(name, max_age=5) for name in self)))

    def doubt(self, name: str) -> None:
        """Has the next request try the provider again, after it failed one."""
        self._verdicts.pop(name, None)

    async def _try(self, name: str) -> ProviderInfo:
        try:
            async with asyncio.timeout(_DESCRIBE_TIMEOUT):
                info = await self[name].describe()
        except TimeoutError:
            info = ProviderInfo(problem=f"its health check took over {_DESCRIBE_TIMEOUT} seconds")
        except SandyardError as error:
            info = ProviderInfo(problem=error.message)
        info.name = name
        # The server itself masks secrets, whatever runs the sandbox.
        if CAPABILITY_OUTPUT_REDACTION not in info.capabilities:
            info.capabilities.append(CAPABILITY_OUTPUT_REDACTION)
        if not info.healthy:
            log.warning("provider is unhealthy", provider=name, problem=info.problem)
        self._verdicts[name] = (time.monotonic(), info)
        return info

    def _ended(self, sandbox_id: str, generation: int, ending: Ending) -> None:
        self.on_ended(sandbox_id, generation, ending)
