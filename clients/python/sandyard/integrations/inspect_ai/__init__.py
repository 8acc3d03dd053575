"""The sandbox provider `sandyard` for Inspect AI, which loads this package through its entry point."""

from sandyard.integrations._settings import SandboxSettings
from sandyard.integrations.inspect_ai._environment import SandyardEnvironment

__all__ = ["SandboxSettings", "SandyardEnvironment"]
