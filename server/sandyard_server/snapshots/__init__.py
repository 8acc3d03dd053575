"""Saved files, and sandboxes made from them."""

from sandyard_server.snapshots.feature import SnapshotFeature
from sandyard_server.snapshots.forks import Forks
from sandyard_server.snapshots.service import Snapshots
from sandyard_server.snapshots.settings import SnapshotSettings
from sandyard_server.snapshots.tables import migrations

__all__ = ["Forks", "SnapshotFeature", "SnapshotSettings", "Snapshots", "migrations"]
