"""A full disk or descriptor table can strike any system call, so it is translated where work is owned."""

import errno

from sandyard.errors import ResourceExhausted, SandyardError

_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM}


def expected(error: BaseException) -> SandyardError | None:
    """Returns the error as callers should see it, or None if it is a bug."""
    if isinstance(error, OSError) and error.errno in _FULL:
        return ResourceExhausted(f"the server's host is out of room: {error.strerror}")
    return error if isinstance(error, SandyardError) else None
