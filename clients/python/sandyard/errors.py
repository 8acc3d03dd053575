"""The errors of the service. The server raises them, and the client raises the same ones again."""

from typing import ClassVar

DOMAIN = "sandyard"


class SandyardError(Exception):
    """A failure of the service. A command's non-zero exit is a result, never one of these."""

    #: The name of the gRPC status code.
    code: ClassVar[str] = "INTERNAL"
    #: The stable reason in `google.rpc.ErrorInfo`.
    reason: ClassVar[str] = "INTERNAL"

    def __init__(self, message: str, **details: str) -> None:
        super().__init__(message)
        self.message = message
        self.details = details


class InvalidArgument(SandyardError):
    """A field is malformed or past its limit. `details["field"]` names it."""

    code = reason = "INVALID_ARGUMENT"

    @classmethod
    def at(cls, field: str, problem: str) -> "InvalidArgument":
        return cls(f"{field}: {problem}", field=field)


class NotFound(SandyardError):
    """There is no such resource, or it is another tenant's."""

    code = reason = "NOT_FOUND"


class FileNotFound(NotFound):
    """A path does not exist in the sandbox. `details["errno"]` is the Linux name, as for every file error."""

    reason = "FILE_NOT_FOUND"


class AlreadyExists(SandyardError):
    """A name or path is taken, or an id was used before for another request."""

    code = reason = "ALREADY_EXISTS"


class Unauthenticated(SandyardError):
    """The token is missing, unknown, expired or revoked."""

    code = reason = "UNAUTHENTICATED"


class PermissionDenied(SandyardError):
    """The token, the operator's policy or a file's permissions forbid this."""

    code = reason = "PERMISSION_DENIED"


class FailedPrecondition(SandyardError):
    """The request is well formed, but things are not in a state that allows it."""

    code = reason = "FAILED_PRECONDITION"


class Unsupported(FailedPrecondition):
    """No provider enforces or offers what the request needs. The message names the gap."""

    reason = "UNSUPPORTED"


class SandboxNotRunning(FailedPrecondition):
    """The sandbox is stopped, failed or deleted. `details` has its `state` and `end_reason`."""

    reason = "SANDBOX_NOT_RUNNING"


class ImageError(FailedPrecondition):
    """An image is missing, forbidden, corrupt or for another machine."""

    reason = "IMAGE_ERROR"


class AgentError(FailedPrecondition):
    """An agent crashed, never listened or answered badly. `details["problem"]` says which."""

    reason = "AGENT_ERROR"


class Aborted(SandyardError):
    """Something changed meanwhile. Read it again before retrying."""

    code = reason = "ABORTED"


class OutOfRange(SandyardError):
    """An offset lies beyond what exists."""

    code = reason = "OUT_OF_RANGE"


class ResourceExhausted(SandyardError):
    """The server, a quota or a disk is full."""

    code = reason = "RESOURCE_EXHAUSTED"


class DataLoss(SandyardError):
    """Stored data is corrupt or gone."""

    code = reason = "DATA_LOSS"


class DeadlineExceeded(SandyardError):
    """The wait is over. The work itself may still go on."""

    code = reason = "DEADLINE_EXCEEDED"


class Unavailable(SandyardError):
    """The server or something behind it cannot be reached. A retry may work."""

    code = reason = "UNAVAILABLE"


class ProviderError(Unavailable):
    """A provider's daemon, cluster or vendor failed."""

    reason = "PROVIDER_ERROR"


class GuestError(Unavailable):
    """The sandbox's guest could not be reached, stalled or sent nonsense."""

    reason = "GUEST_ERROR"
