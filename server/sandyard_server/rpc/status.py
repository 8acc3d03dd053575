"""The one place where the server's errors become gRPC statuses."""

import errno

import grpc
import structlog
from google.protobuf.any_pb2 import Any
from google.rpc import error_details_pb2, status_pb2

from sandyard.errors import DOMAIN, ResourceExhausted, SandyardError

log = structlog.get_logger()

# A status travels as metadata, and clients drop metadata that is past 8 KiB.
_MAX_MESSAGE = 1500
_MAX_DETAIL = 256
_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM}


def as_error(error: Exception, method: str) -> SandyardError:
    """An unexpected error's text stays in the log, since it could hold anything."""
    if isinstance(error, SandyardError):
        return error
    if isinstance(error, OSError) and error.errno in _FULL:
        return ResourceExhausted(f"the server's host is out of room: {error.strerror}")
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
