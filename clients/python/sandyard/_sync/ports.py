# Generated from ../_async/ports.py by `make generate`. Do not edit.
"""Ways in to a port on a sandbox's loopback."""

import socket
from collections.abc import Callable
from typing import Literal

from sandyard._fields import Seconds, build, duration, enum_value, new_id
from sandyard._sync import primitives
from sandyard._sync.handle import Handle
from sandyard._sync.tunnel import Forward, Tunnel, open_tunnel
from sandyard.errors import InvalidArgument
from sandyard.v1 import port_pb2


class Ports(Handle):
    def expose(
        self, port: int, kind: Literal["http", "tcp"] = "http", *, ttl: Seconds | None = None
    ) -> port_pb2.Exposure:
        """Has the server offer a port: at a `url` that holds a token, or an `address` on its own loopback."""
        request = build(
            port_pb2.ExposePortRequest,
            sandbox=self.id,
            port=port,
            kind=enum_value(port_pb2.ExposureKind, kind, "kind"),
            ttl=duration(ttl, "ttl"),
            request_id=new_id(),
        )
        return (self._rpc.call(self._rpc.sandboxes.ExposePort, request)).exposure

    def exposures(self) -> list[port_pb2.Exposure]:
        request = port_pb2.ListPortsRequest(sandbox=self.id)
        return list((self._rpc.call(self._rpc.sandboxes.ListPorts, request)).exposures)

    def revoke(self, exposure_id: str) -> None:
        """Ends an exposure and cuts its connections."""
        request = build(port_pb2.RevokePortRequest, sandbox=self.id, exposure_id=exposure_id)
        self._rpc.call(self._rpc.sandboxes.RevokePort, request)

    def connect(self, port: int) -> Tunnel:
        """Opens one connection to a port."""
        return open_tunnel(self._rpc, self._port(port))

    def forward(
        self,
        port: int,
        *,
        local_port: int = 0,
        local_host: str = "127.0.0.1",
        on_error: Callable[[Exception], object] | None = None,
    ) -> Forward:
        """Listens on the caller's machine until closed. `on_error` hears of connections that failed."""
        target = self._port(port)
        if not 0 <= local_port < 65536:
            raise InvalidArgument.at("local_port", "must be from 0 to 65,535")
        family = socket.AF_INET6 if ":" in local_host else socket.AF_INET
        listener = primitives.run_blocking(socket.create_server, (local_host, local_port), family=family)
        return Forward(self._rpc, target, listener, on_error)

    def _port(self, port: int) -> port_pb2.TunnelPortRequest.Open:
        if not 0 < port < 65536:
            raise InvalidArgument.at("port", "must be from 1 to 65,535")
        return port_pb2.TunnelPortRequest.Open(sandbox=self.id, port=port)
