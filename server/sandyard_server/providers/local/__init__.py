"""Sandboxes made of Linux namespaces, seccomp and cgroups, with no daemon, root or download."""

from sandyard_server.providers.local.provider import LocalProvider

__all__ = ["LocalProvider"]
