"""Offers the images of the providers that keep theirs in the server."""

from sandyard.errors import InvalidArgument, Unsupported
from sandyard_server import checks
from sandyard_server.assembly.app import App
from sandyard_server.images import ImageStore
from sandyard_server.rpc.images import ImageHandlers


async def install(app: App) -> None:
    providers = app.sandboxes.providers

    def store_of(provider: str) -> ImageStore:
        if provider:
            checks.name("provider", provider, 32)
            if provider not in providers:
                enabled = ", ".join(providers) or "none"
                raise InvalidArgument.at(
                    "provider", f"`{provider}` is not enabled; the server has: {enabled}"
                )
        for name in [provider] if provider else providers:
            store = getattr(providers[name], "images", None)
            if isinstance(store, ImageStore):
                if not store.is_open:
                    raise Unsupported(f"provider {name} does not work on this host; see `sandyard doctor`")
                return store
        who = f"provider {provider} does not keep" if provider else "no enabled provider keeps"
        raise Unsupported(f"{who} its images in the server; use the tools of its daemon, cluster or vendor")

    app.handlers.append(ImageHandlers(store_of))
