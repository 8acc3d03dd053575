"""Installs tokens and the audit log."""

from sandyard_server.access import audit
from sandyard_server.access.tokens import Tokens
from sandyard_server.assembly.app import App
from sandyard_server.rpc.access import AccessHandlers


async def install(app: App) -> None:
    configured = app.settings.general.token
    tokens = app.share(Tokens(app.store, configured.get_secret_value() if configured else None))
    await tokens.open()
    await app.store.migrate(audit.migrations)
    trail = audit.Audit(app.store, app.tasks, app.settings.section("audit", audit.AuditSettings))
    app.observers.append(trail.observe)
    app.cleanup.push_async_callback(trail.flush)
    app.handlers.append(AccessHandlers(tokens, trail))
