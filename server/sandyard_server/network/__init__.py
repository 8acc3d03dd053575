"""What leaves a sandbox through the proxy, and what comes in through its exposed ports."""

from sandyard_server.network.egress import Egress
from sandyard_server.network.ingress import Ingress
from sandyard_server.network.policy import canonicalize, within
from sandyard_server.network.ports import Ports

__all__ = ["Egress", "Ingress", "Ports", "canonicalize", "within"]
