"""The operator's say over sandboxes."""

from typing import Literal

from pydantic import Field

from sandyard_server.checks import YEAR
from sandyard_server.settings import Section


class DefaultLimits(Section):
    """Applied to a sandbox that names none, where its provider can enforce them. Zero means no limit."""

    cpus: float = Field(default=2, ge=0)
    memory_mib: int = Field(default=2048, ge=0)
    processes: int = Field(default=1024, ge=0)
    disk_mib: int = Field(default=0, ge=0)


class SandboxSettings(Section):
    max_count: int = Field(default=4096, ge=1)
    default_ttl_seconds: float = Field(default=3600, gt=0, le=YEAR)
    max_ttl_seconds: float = Field(default=YEAR, gt=0, le=YEAR)
    default_limits: DefaultLimits = DefaultLimits()
    #: Providers to try first.
    prefer: tuple[str, ...] = ()
    minimum_isolation: Literal[
        "host_process", "sandbox", "container", "user_space_kernel", "lightweight_vm", "remote_sandbox"
    ] = "host_process"
    #: Deleted sandboxes' records, logs and request ids go after this long, or beyond this many.
    retention_seconds: float = Field(default=24 * 3600, ge=0)
    retention_count: int = Field(default=100_000, ge=0)
    log_mib: int = Field(default=8, ge=1)
    reconcile_seconds: float = Field(default=30, gt=0)


class Quota(Section):
    """What one tenant may have at once. Stopped sandboxes count toward `sandboxes` only."""

    sandboxes: int | None = Field(default=None, ge=0)
    cpus: float | None = Field(default=None, ge=0)
    memory_mib: int | None = Field(default=None, ge=0)
