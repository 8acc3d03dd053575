"""The Python client for Sandyard. Each name is imported when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sandyard._api import *  # noqa: F403
else:
    # Most programs use one client, and need not load the other.
    _SHORT_CUTS = {
        "Client": "_sync.client",
        "AsyncClient": "_async.client",
        "Chunk": "_results",
        "Result": "_results",
    }

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version("sandyard")
        # `from sandyard import errors` asks here before it looks for a module.
        if name == "__all__" or name[:1].isupper():
            for module in ("errors", _SHORT_CUTS.get(name, "_api")):
                if (found := getattr(import_module(f"sandyard.{module}"), name, None)) is not None:
                    globals()[name] = found
                    return found
        raise AttributeError(f"module 'sandyard' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))
