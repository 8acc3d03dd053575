"""Turns a failed call back into the error that the server raised."""

from typing import Any

from sandyard import errors
from sandyard._endpoint import Endpoint
from sandyard._grpc import grpc
from sandyard.errors import SandyardError

_BY_REASON: dict[str, type[SandyardError]] = {
    kind.reason: kind
    for kind in vars(errors).values()
    if isinstance(kind, type) and issubclass(kind, SandyardError)
}
_BROKEN_TRANSPORT = (
    "Stream removed",
    "RST_STREAM",
    "Internal error from Core",
    "execute_batch",
    "Socket closed",
)
_NO_CONNECTION = ("failed to connect", "errors resolving", "DNS resolution failed", "address lookup failed")


def sent_by_server(failure: grpc.RpcError) -> SandyardError | None:
    """The server's own error, or None if the failure came from gRPC or from something on the path."""
    trailers: Any = failure.trailing_metadata()
    for key, value in trailers or ():
        if key == "grpc-status-details-bin":
            from google.rpc import error_details_pb2, status_pb2

            status, info = status_pb2.Status.FromString(value), error_details_pb2.ErrorInfo()
            if any(detail.Unpack(info) and info.domain == errors.DOMAIN for detail in status.details):
                # A newer server may know more reasons; their status code still says what kind they are.
                kind = _BY_REASON.get(info.reason) or _BY_REASON.get(failure.code().name, SandyardError)
                error = kind(status.message)
                error.details = dict(info.metadata)
                return error
    return None


def is_dropped(failure: grpc.RpcError) -> bool:
    """Whether a failure that the server did not send means that the connection broke."""
    if failure.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return True
    return any(sign in (failure.details() or "") for sign in _BROKEN_TRANSPORT)


def was_never_sent(failure: grpc.RpcError) -> bool:
    return any(sign in (failure.details() or "") for sign in _NO_CONNECTION)


def translate(failure: grpc.RpcError, endpoint: Endpoint) -> SandyardError:
    error = sent_by_server(failure)
    if isinstance(error, errors.Unauthenticated) and "SANDYARD_TOKEN" not in error.message:
        return errors.Unauthenticated(
            f"{error.message.rstrip('.')}. Pass a token for {endpoint.address}, or set SANDYARD_TOKEN.",
            **error.details,
        )
    if error:
        return error
    text = failure.details() or failure.code().name
    if was_never_sent(failure):
        return _unreachable(text.rpartition("last error: ")[2], endpoint)
    if is_dropped(failure):
        return errors.Unavailable(
            f"lost the connection to {endpoint.address} ({text}); what was asked for may have happened",
            address=endpoint.address,
        )
    if failure.code() == grpc.StatusCode.UNIMPLEMENTED:
        return errors.Unsupported(f"{endpoint.address} lacks this call; is it an older server? ({text})")
    if "larger than max" in text:
        return errors.InvalidArgument.at("request", f"is too large ({text})")
    return _BY_REASON.get(failure.code().name, SandyardError)(text)


def _unreachable(cause: str, endpoint: Endpoint) -> SandyardError:
    if any(sign in cause.lower() for sign in ("ssl", "tls", "handshake", "certificate", "verification")):
        advice = "Check the CA, the client certificate and the server's name, and that it uses TLS."
    elif "Permission denied" in cause:
        advice = "Only the user who started the server may open its socket."
    elif any(sign in cause for sign in ("Socket closed", "reset by peer", "End of TCP stream")):
        advice = "If the server uses TLS, write tls://HOST:PORT, with a client certificate if it needs one."
    else:
        advice = "Start one with `sandyard serve`, or set SANDYARD_ADDRESS."
    cause = cause.rpartition("Failed to connect to remote host: ")[2].rpartition("error: ")[2]
    return errors.Unavailable(
        f"no Sandyard server answers at {endpoint.address} ({cause}). {advice}", address=endpoint.address
    )
