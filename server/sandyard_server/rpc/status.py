"""The one place where the server's errors become gRPC statuses."""

import grpc
import structlog
from google.protobuf.any_pb2 import Any
from google.rpc import error_details_pb2, status_pb2

from sandyard.errors import DOMAIN, SandyardError
from sandyard_server.exhaustion import expected

log = structlog.get_logger()

# A status travels as metadata, and clients drop metadata that is past 8 KiB.
_MAX_MESSAGE = 1500
_MAX_DETAIL = 256


def as_error(error: Exception, method: str) -> SandyardError:
    """An unexpected error's text stays in the log, since it could hold anything."""
    if known := expected(error):
        return known
    log.error("call failed", method=method, exc_info=error)
    return SandyardError("the server failed unexpectedly; its log has the cause")


def as_status(error: SandyardError) -> tuple[grpc.StatusCode, str, tuple[tuple[str, bytes]]]:
    code = grpc.StatusCode[error.code]
    message = _cut(error.message, _MAX_MESSAGE)
    details = {key: _cut(str(value), _MAX_DETAIL) for key, value in error.details.items()}
    info = Any()
    info.Pack(error_details_pb2.ErrorInfo(domain=DOMAIN, reason=error.reason, metadata=details))
    status = status_pb2.Status(code=code.value[0], message=message, details=[info])
    return code, message, (("grpc-status-details-bin", status.SerializeToString()),)


def _cut(text: str, limit: int) -> str:
    data = text.encode(errors="replace")
    return data.decode() if len(data) <= limit else data[:limit].decode(errors="ignore") + "..."
