"""The `[snapshots]` table of the config file."""

from pydantic import PositiveInt

from sandyard_server.settings import Section
from sandyard_server.workspace.tar import TreeLimits


class SnapshotSettings(Section):
    #: How many snapshots one tenant may keep.
    max_count: PositiveInt = 10_000
    #: What a tenant's workspace snapshots may take up together.
    max_total_mib: PositiveInt = 256 << 10
    #: What one workspace snapshot may hold.
    max_mib: PositiveInt = 32 << 10
    max_entries: PositiveInt = 2_000_000

    @property
    def limits(self) -> TreeLimits:
        return TreeLimits(self.max_mib << 20, self.max_entries)
