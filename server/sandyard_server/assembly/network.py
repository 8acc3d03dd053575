"""Installs the egress proxy, the ingress and exposed ports."""

import asyncio

from sandyard_server.assembly.app import App
from sandyard_server.network import Egress, Ingress, Ports, tables
from sandyard_server.network.dialer import Dialer
from sandyard_server.network.settings import IngressSettings, NetworkSettings
from sandyard_server.network.trust import Authority, Roots
from sandyard_server.rpc.ports import PortHandlers
from sandyard_server.secrets import SecretDelivery, Secrets


async def install(app: App) -> None:
    settings = app.settings.section("network", NetworkSettings)
    vault = app.part(Secrets).vault
    await app.store.migrate(tables.migrations)

    dialer = Dialer(settings, await asyncio.to_thread(Roots, settings.extra_ca_files))
    report = app.sandboxes.logs.note
    egress = app.share(Egress(dialer, Authority(vault), app.part(SecretDelivery), app.store, report))
    app.cleanup.push_async_callback(egress.close)
    await egress.open()

    ingress = app.share(Ingress(app.settings.section("ingress", IngressSettings), app.store, vault))
    app.cleanup.push_async_callback(ingress.close)
    ports = app.share(Ports(app.sandboxes, ingress, app.store, app.tasks))
    app.cleanup.push_async_callback(ports.close)
    await ports.load()
    app.on_start.append(ports.resume)

    app.sandboxes.features += [egress, ports]
    app.handlers.append(PortHandlers(app.sandboxes, ports))
