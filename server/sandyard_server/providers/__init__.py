"""What a provider implements. Third parties import from here."""

from sandyard_server.providers.connection import Connection
from sandyard_server.providers.provider import (
    WORKSPACE,
    BackingGone,
    Bind,
    Launch,
    Placement,
    Provider,
    ProviderContext,
    Volume,
)

__all__ = [
    "WORKSPACE",
    "BackingGone",
    "Bind",
    "Connection",
    "Launch",
    "Placement",
    "Provider",
    "ProviderContext",
    "Volume",
]
