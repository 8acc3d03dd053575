# Generated from ../_async/tunnel.py by `make generate`. Do not edit.
"""TCP connections to a sandbox's loopback, carried by the server's own port."""

import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Self

from sandyard import _status
from sandyard._grpc import grpc
from sandyard._sources import split
from sandyard._sync import primitives
from sandyard._sync.primitives import Duplex
from sandyard._sync.transport import Transport
from sandyard.errors import SandyardError, Unavailable
from sandyard.v1.port_pb2 import TunnelPortRequest, TunnelPortResponse

_MAX_CONNECTIONS = 512


class Tunnel:
    """One connection. Nothing resumes it, since the port cannot be asked to repeat itself."""

    def __init__(self, rpc: Transport, call: Duplex[TunnelPortRequest, TunnelPortResponse]) -> None:
        self._rpc = rpc
        self._call = call
        self._port_ended = False

    def send(self, data: bytes) -> None:
        for piece in split(data):
            if not self._call.send(TunnelPortRequest(data=piece)):
                raise Unavailable("the tunnel has closed")

    def send_eof(self) -> None:
        self._call.send(TunnelPortRequest(end=True))
        self._call.end()

    def receive(self) -> bytes:
        """The next bytes, or none once the port will send no more."""
        try:
            while not self._port_ended:
                reply = self._call.read()
                if reply is None or reply.end:
                    self._port_ended = True
                elif data := reply.data:
                    return data
        except grpc.RpcError as failure:
            raise _status.translate(failure, self._rpc.endpoint) from None
        return b""

    def close(self) -> None:
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def _drain(self) -> None:
        """Waits until the server has all that was sent, which closing would throw away."""
        with suppress(grpc.RpcError):
            while self._call.read() is not None:
                pass


def open_tunnel(rpc: Transport, target: TunnelPortRequest.Open) -> Tunnel:
    allowance = rpc.allowance()
    while True:
        call = Duplex(rpc.sandboxes.TunnelPort, rpc.endpoint)
        try:
            call.send(TunnelPortRequest(open=target))
            call.read()
            return Tunnel(rpc, call)
        except grpc.RpcError as failure:
            rpc.recover(allowance, failure)
        except BaseException:
            call.cancel()
            raise


class Forward:
    """A listener on the caller's machine, whose connections go to a port in a sandbox."""

    def __init__(
        self,
        rpc: Transport,
        target: TunnelPortRequest.Open,
        listener: socket.socket,
        on_error: Callable[[Exception], object] | None,
    ) -> None:
        self._rpc = rpc
        self._target = target
        self._listener = listener
        self._on_error = on_error or partial(logging.getLogger("sandyard").warning, "cannot forward: %s")
        self._connections: dict[socket.socket, primitives.Background] = {}
        self._tunnels: set[Tunnel] = set()
        self._closed = False
        host, port = listener.getsockname()[:2]
        self.port: int = port
        #: `HOST:PORT` on the caller's machine.
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._acceptor = primitives.Background(self._accept)

    def close(self) -> None:
        """Stops listening, and cuts the connections that are open."""
        self._closed = True
        _shut_down(self._listener)
        self._acceptor.cancel()
        self._acceptor.join()
        self._listener.close()
        for tunnel in list(self._tunnels):
            tunnel.close()
        for connection, carrier in list(self._connections.items()):
            _shut_down(connection)
            carrier.cancel()
            carrier.join()
            connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def _accept(self) -> None:
        while not self._closed:
            try:
                connection = primitives.accept(self._listener)
            except TimeoutError:
                continue
            except OSError as error:
                if not self._closed:
                    self._on_error(error)
                    primitives.sleep(0.2)
                continue
            self._connections = {
                open_: task for open_, task in self._connections.items() if open_.fileno() >= 0
            }
            if len(self._connections) >= _MAX_CONNECTIONS:
                connection.close()
                self._on_error(Unavailable(f"{_MAX_CONNECTIONS} connections are open already"))
            else:
                self._connections[connection] = primitives.Background(partial(self._carry, connection))

    def _carry(self, connection: socket.socket) -> None:
        try:
            with connection:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with open_tunnel(self._rpc, self._target) as tunnel:
                    self._tunnels.add(tunnel)
                    try:
                        if not self._closed:
                            _join(connection, tunnel)
                    finally:
                        self._tunnels.discard(tunnel)
        except SandyardError as error:
            if not self._closed:
                self._on_error(error)
        except OSError:
            pass  # The local program has hung up, which is its right.


def _join(connection: socket.socket, tunnel: Tunnel) -> None:
    def send() -> None:
        with suppress(SandyardError):
            with suppress(OSError):
                while data := primitives.receive(connection, 1 << 18):
                    tunnel.send(data)
            tunnel.send_eof()

    sender = primitives.Background(send)
    try:
        while data := tunnel.receive():
            primitives.send_all(connection, data)
        connection.shutdown(socket.SHUT_WR)
        tunnel._drain()
    finally:
        tunnel.close()
        _shut_down(connection)
        sender.cancel()
        sender.join()


def _shut_down(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
