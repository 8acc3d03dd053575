"""The operator's say over agents."""

import os
from pathlib import Path

from pydantic import Field

from sandyard.errors import InvalidArgument
from sandyard_server.checks import YEAR
from sandyard_server.settings import Section


class ModelGateway(Section):
    """A LiteLLM proxy or the like, which agents use without ever holding its key."""

    base_url: str = Field(pattern=r"^https?://[^/\s]+")
    #: Where the key is: one of a file and a variable of the server's environment.
    key_file: Path | None = None
    key_env: str = ""

    def read_key(self) -> bytes:
        """Blocks."""
        field = "agents.model_gateway"
        if (self.key_file is None) == (not self.key_env):
            raise InvalidArgument.at(field, "needs exactly one of `key_file` and `key_env`")
        try:
            key = self.key_file.read_bytes() if self.key_file else os.environb.get(self.key_env.encode(), b"")
        except OSError as error:
            raise InvalidArgument.at(f"{field}.key_file", f"cannot be read: {error.strerror}") from None
        if not (key := key.removeprefix(b"\xef\xbb\xbf").strip()):
            raise InvalidArgument.at(field, f"{self.key_file or self.key_env} is empty or not set")
        return key


class AgentSettings(Section):
    max_instances: int = Field(4096, ge=1)
    default_ttl_seconds: float = Field(7200, gt=0, le=YEAR)
    #: The pause before a restart starts here and doubles with each crash in a row.
    restart_delay_seconds: float = Field(0.1, ge=0)
    max_restart_delay_seconds: float = Field(30, ge=0)
    #: After this many restarts in a row the instance has failed.
    max_restarts: int = Field(8, ge=0)
    #: A run that lasts this long ends a row of crashes.
    healthy_seconds: float = Field(60, ge=0)
    #: What one tenant's folders, bundles and saved state may hold in all.
    tenant_objects_mib: int = Field(32 << 10, ge=1)
    object_retention_seconds: float = Field(7 * 24 * 3600, ge=0)
    model_gateway: ModelGateway | None = None
