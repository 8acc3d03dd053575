"""The gRPC server, with health and reflection."""

import contextlib
import importlib
import pkgutil
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, cast

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

import sandyard.v1
from sandyard_server.access.tokens import Tokens
from sandyard_server.calls import Observer
from sandyard_server.checks import MIB
from sandyard_server.rpc.dispatch import CallSettings, Dispatcher
from sandyard_server.rpc.listeners import TlsSettings, listen
from sandyard_server.settings import Settings

_OPTIONS = (
    # Otherwise a second server could bind the same port and take some of the calls.
    ("grpc.so_reuseport", 0),
    # Above every field's own limit, so that a request past one of those hears which.
    ("grpc.max_receive_message_length", 16 * MIB),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_frame_size", 4 * MIB),
    # A burst of calls waits for the event loop instead of being cancelled by gRPC.
    ("grpc.server.max_pending_requests", 16384),
    ("grpc.server.max_pending_requests_hard_limit", 32768),
)


def services() -> Iterator[ServiceDescriptor]:
    for module in pkgutil.iter_modules(sandyard.v1.__path__):
        if module.name.endswith("_service_pb2"):
            yield from importlib.import_module(
                f"sandyard.v1.{module.name}"
            ).DESCRIPTOR.services_by_name.values()


class _Symbols:
    """The default descriptor pool, but one that also finds methods, as `grpcurl describe` expects."""

    def FindFileContainingSymbol(self, symbol: str) -> Any:
        pool = descriptor_pool.Default()
        try:
            return pool.FindFileContainingSymbol(symbol)
        except KeyError:
            return pool.FindMethodByName(symbol).containing_service.file

    def __getattr__(self, name: str) -> Any:
        return getattr(descriptor_pool.Default(), name)


class RpcServer:
    def __init__(self, settings: Settings, tokens: Tokens, observers: Sequence[Observer]) -> None:
        self._insecure = settings.general.insecure
        self._tls = settings.section("tls", TlsSettings)
        self._calls = settings.section("calls", CallSettings)
        self._dispatcher = Dispatcher(tokens, observers, self._calls)

    @contextlib.asynccontextmanager
    async def serving(self, handlers: Sequence[object], addresses: Sequence[str]) -> AsyncIterator[list[str]]:
        """Gives the addresses as they were bound."""
        server = grpc.aio.server(options=_OPTIONS)
        names = [self._register(server, service, handlers) for service in services()]
        checker = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(checker, server)
        for name in ("", *names):
            await checker.set(name, health_pb2.HealthCheckResponse.SERVING)
        reflection.enable_server_reflection(
            [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server, cast(Any, _Symbols())
        )
        bound = [listen(server, address, self._tls, self._insecure) for address in addresses]
        await server.start()
        try:
            yield bound
        finally:
            await checker.enter_graceful_shutdown()
            self._dispatcher.end_reply_streams()
            await server.stop(self._calls.shutdown_seconds)

    def _register(
        self, server: grpc.aio.Server, service: ServiceDescriptor, handlers: Sequence[object]
    ) -> str:
        methods = {
            method.name: self._dispatcher.bind(method, getattr(owner, method.name))
            for method in service.methods
            for owner in handlers
            if hasattr(owner, method.name)
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, methods)])
        return service.full_name
