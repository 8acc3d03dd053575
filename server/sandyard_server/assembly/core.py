"""Opens the store, the providers and the sandboxes, which every other part builds on."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

from sandyard_server.assembly.app import App
from sandyard_server.providers.registry import Providers
from sandyard_server.rpc.commands import CommandHandlers
from sandyard_server.rpc.sandboxes import SandboxHandlers
from sandyard_server.sandboxes import Commands, Sandboxes, tables
from sandyard_server.sandboxes.profiles import Profiles
from sandyard_server.sandboxes.reaper import TICK_SECONDS, Reaper
from sandyard_server.sandboxes.reconciler import Reconciler
from sandyard_server.sandboxes.settings import Quota, SandboxSettings
from sandyard_server.settings import Settings, as_list
from sandyard_server.state_dir import DATABASE
from sandyard_server.store import Store
from sandyard_server.tasks import Tasks

#: A provider that is slow to answer delays the start this long, and is then reconciled in the background.
_FIRST_RECONCILE_SECONDS = 10


async def open_core(settings: Settings, state_dir: Path, stack: AsyncExitStack) -> App:
    sandbox_settings = settings.section("sandboxes", SandboxSettings)
    profiles = Profiles(settings.tables("profiles", dict[str, Any]))
    quotas = settings.tables("quotas", Quota)
    provider_tables: dict[str, dict[str, Any]] = {"local": {}}
    provider_tables |= settings.tables("providers", dict[str, Any])
    for name in as_list(settings.general.enable):
        provider_tables.setdefault(name, {})

    store = Store(state_dir / DATABASE)
    await store.open()
    stack.push_async_callback(store.close)
    await store.migrate(tables.migrations)
    tasks = Tasks()
    providers = Providers(tasks)
    stack.push_async_callback(providers.close)
    stack.push_async_callback(tasks.close)
    await providers.open(provider_tables, state_dir, store)

    sandboxes = Sandboxes(store, tasks, providers, sandbox_settings, profiles, quotas)
    await sandboxes.roster.load()
    app = App(settings, state_dir, store, tasks, sandboxes, Commands(sandboxes), stack)
    app.handlers += [SandboxHandlers(sandboxes), CommandHandlers(sandboxes, app.commands)]
    app.share(Reaper(sandboxes, store, tasks))
    app.on_start.append(partial(_start_upkeep, app))
    return app


async def _start_upkeep(app: App) -> None:
    reconciler, reaper = Reconciler(app.sandboxes, app.tasks), app.part(Reaper)
    period = app.sandboxes.settings.reconcile_seconds
    first_rounds = []
    for name in app.sandboxes.providers:
        first_rounds.append(app.tasks.spawn(reconciler.reconcile(name), f"adopt {name}"))
        app.tasks.spawn(app.sandboxes.providers.describe(name), f"try {name}")
        app.tasks.every(period, partial(reconciler.reconcile, name), f"reconcile {name}")
    if first_rounds:
        await asyncio.wait(first_rounds, timeout=_FIRST_RECONCILE_SECONDS)
    await reaper.tick()
    app.tasks.every(TICK_SECONDS, reaper.tick, "reaper")
    app.tasks.every(period, reaper.purge, "retention")
