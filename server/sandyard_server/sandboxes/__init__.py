"""Sandboxes: records, lifecycle, commands and logs."""

from sandyard_server.sandboxes.commands import Commands
from sandyard_server.sandboxes.features import Feature, Live
from sandyard_server.sandboxes.service import Sandboxes

__all__ = ["Commands", "Feature", "Live", "Sandboxes"]
