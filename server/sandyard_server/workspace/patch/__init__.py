"""Patches in the V4A format, which finds its place by context and has no line numbers."""

from sandyard_server.workspace.patch.apply import apply_patch

__all__ = ["apply_patch"]
