"""The server's SQLite database."""

from sandyard_server.store.database import Store

__all__ = ["Store"]
