"""Adapters for other frameworks. Each module needs the extra of the same name."""

from sandyard.integrations._settings import SandboxSettings

__all__ = ["SandboxSettings"]
