"""Installs pools, metrics and traces."""

import asyncio

from sandyard.errors import InvalidArgument
from sandyard_server.assembly.app import App
from sandyard_server.network import Egress
from sandyard_server.operations import pools
from sandyard_server.rpc.operations import OperationHandlers
from sandyard_server.sandboxes.reaper import Reaper
from sandyard_server.settings import Section


class MetricsSettings(Section):
    #: `host:port` of the Prometheus page, which has no authentication.
    listen: str = ""


class TraceSettings(Section):
    #: An OTLP/HTTP address, such as `http://localhost:4318/v1/traces`.
    endpoint: str = ""


async def install(app: App) -> None:
    await app.store.migrate(pools.migrations)
    warm = pools.Pools(app.sandboxes, app.store, app.tasks)
    configured = app.settings.tables("pools", pools.PoolSettings)
    app.on_start.append(lambda: warm.open(configured))
    app.cleanup.push_async_callback(warm.close)
    app.handlers.append(OperationHandlers(app.sandboxes, warm, app.part(Reaper)))

    if address := app.settings.section("metrics", MetricsSettings).listen:
        from sandyard_server.operations.metrics import Metrics

        metrics = Metrics(app.sandboxes, warm, app.part(Egress).tally)
        app.cleanup.push_async_callback(asyncio.to_thread, metrics.serve(address))
        app.observers.append(metrics.observe)
        app.sandboxes.roster.on_change = metrics.observe_change

    if endpoint := app.settings.section("traces", TraceSettings).endpoint:
        try:
            from sandyard_server.operations.traces import Traces
        except ImportError:
            raise InvalidArgument.at("traces.endpoint", "needs the `otel` extra to be installed") from None
        traces = Traces(endpoint)
        app.cleanup.push_async_callback(asyncio.to_thread, traces.close)
        app.observers.append(traces.observe)
