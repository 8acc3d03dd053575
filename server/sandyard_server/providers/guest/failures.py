"""Turns the guest's error frames into the service's errors."""

import struct

from sandyard import errors
from sandyard_server.providers.guest.wire import Fields

_HEAD = struct.Struct("<BI")
_FILE_ERROR, _USER_ERROR = 9, 10
_KINDS: dict[int, type[errors.SandyardError]] = {
    2: errors.Unsupported,
    3: errors.InvalidArgument,
    4: errors.NotFound,
    5: errors.AlreadyExists,
    6: errors.FailedPrecondition,
    7: errors.OutOfRange,
    8: errors.ResourceExhausted,
}
# Linux's numbers, which the `errno` module does not have on other systems.
_ERRNOS: dict[int, tuple[str, type[errors.SandyardError]]] = {
    1: ("EPERM", errors.PermissionDenied),
    2: ("ENOENT", errors.FileNotFound),
    5: ("EIO", errors.FailedPrecondition),
    6: ("ENXIO", errors.FailedPrecondition),
    11: ("EAGAIN", errors.ResourceExhausted),
    12: ("ENOMEM", errors.ResourceExhausted),
    13: ("EACCES", errors.PermissionDenied),
    16: ("EBUSY", errors.FailedPrecondition),
    17: ("EEXIST", errors.AlreadyExists),
    18: ("EXDEV", errors.FailedPrecondition),
    20: ("ENOTDIR", errors.FailedPrecondition),
    21: ("EISDIR", errors.FailedPrecondition),
    22: ("EINVAL", errors.FailedPrecondition),
    23: ("ENFILE", errors.ResourceExhausted),
    24: ("EMFILE", errors.ResourceExhausted),
    26: ("ETXTBSY", errors.FailedPrecondition),
    27: ("EFBIG", errors.ResourceExhausted),
    28: ("ENOSPC", errors.ResourceExhausted),
    30: ("EROFS", errors.PermissionDenied),
    31: ("EMLINK", errors.ResourceExhausted),
    36: ("ENAMETOOLONG", errors.InvalidArgument),
    39: ("ENOTEMPTY", errors.FailedPrecondition),
    40: ("ELOOP", errors.FailedPrecondition),
    95: ("EOPNOTSUPP", errors.FailedPrecondition),
    107: ("ENOTCONN", errors.FailedPrecondition),
    116: ("ESTALE", errors.Aborted),
    122: ("EDQUOT", errors.ResourceExhausted),
}
# Errors travel in gRPC metadata, which is small.
_SHOWN_PATH = 512


def decode_error(payload: bytes) -> errors.SandyardError:
    fields = Fields(payload)
    kind, number = fields.numbers(_HEAD)
    message = fields.text()
    if kind == _FILE_ERROR:
        path = fields.text(8192)
        if len(path) > _SHOWN_PATH:
            path = "…" + path[-_SHOWN_PATH:]
        name, error = _ERRNOS.get(number, (f"E{number}", errors.FailedPrecondition))
        return error(f"{path}: {message}", errno=name, path=path)
    if kind == _USER_ERROR:
        return errors.FailedPrecondition(message, field="user")
    if kind in _KINDS:
        return _KINDS[kind](message)
    return errors.GuestError(f"the sandbox's guest refused the call: {message}")
