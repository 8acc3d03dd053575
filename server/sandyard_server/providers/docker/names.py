"""What this server calls its things in a daemon. They are a stored format: sandboxes outlive upgrades."""

import hashlib
from dataclasses import dataclass

#: Mounted under /dev, which the runtime makes anew, so no image or snapshot has a say in the path.
GUEST_DIR = "/dev/sandyard"
GUEST = f"{GUEST_DIR}/sandyard-guest"
SOCKET_DIR = "/dev/sandyard-socket"
SOCKET_NAME = "guest.sock"
RELAY_ADDRESS = "@sandyard-guest"
GUEST_VOLUME_PREFIX = "sandyard-guest-"

#: No registry can answer for this host, so an image that has gone is never pulled from a stranger.
NO_REGISTRY = "sandyard.invalid"
#: Stands in for a sandbox's id in the containers that find out what a daemon can do.
TRIAL = "trial"

FORMAT_LABEL = "sandyard.format"
SERVER_LABEL = "sandyard.server"
PROVIDER_LABEL = "sandyard.provider"
SANDBOX_LABEL = "sandyard.sandbox"
#: The ImageConfig, in base64. The container's own settings are the guest's, and a snapshot inherits those.
CONFIG_LABEL = "sandyard.image-config"
SNAPSHOT_LABEL = "sandyard.snapshot"


@dataclass(frozen=True)
class Names:
    server_id: str
    provider: str

    @property
    def owner(self) -> str:
        """Valid in the name of a container, a volume and an image."""
        return f"{self.server_id}{hashlib.sha256(self.provider.encode()).hexdigest()[:6]}"

    def labels(self, sandbox_id: str = "") -> dict[str, str]:
        return {
            FORMAT_LABEL: "1",
            SERVER_LABEL: self.server_id,
            PROVIDER_LABEL: self.provider,
            SANDBOX_LABEL: sandbox_id,
        }

    @property
    def label_filter(self) -> list[str]:
        return [f"{SERVER_LABEL}={self.server_id}", f"{PROVIDER_LABEL}={self.provider}"]

    def container(self, sandbox_id: str) -> str:
        return f"sandyard-{self.owner}-{sandbox_id}"

    def engine(self, sandbox_id: str) -> str:
        return f"{self.container(sandbox_id)}-engine"

    def filler(self, sandbox_id: str) -> str:
        return f"{self.container(sandbox_id)}-filler"

    def hosts_volume(self, sandbox_id: str) -> str:
        return f"{self.container(sandbox_id)}-hosts"

    def repository(self, kind: str) -> str:
        return f"{NO_REGISTRY}/{self.owner}/{kind}"
