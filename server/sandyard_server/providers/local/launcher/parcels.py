"""Passes a value of any size, with descriptors, over a packet socket. The value goes as a file in memory."""

import array
import marshal
import os
import socket
from collections.abc import Sequence
from typing import Any

#: As many as the kernel passes in one message.
_MAX_DESCRIPTORS = 253
_TRUNCATED = int(socket.MSG_CTRUNC)


def send(link: socket.socket, value: Any, descriptors: Sequence[int]) -> None:
    file = os.memfd_create("parcel")
    try:
        os.write(file, marshal.dumps(value))
        link.sendmsg([b"?"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [file, *descriptors]))])
    finally:
        os.close(file)


def receive(link: socket.socket) -> tuple[Any, list[int]]:
    """The descriptors close on exec. Raises ConnectionError once the sender has gone."""
    _, attached, flags, _ = link.recvmsg(1, socket.CMSG_LEN(4 * _MAX_DESCRIPTORS), socket.MSG_CMSG_CLOEXEC)
    if not attached or flags & _TRUNCATED:
        raise ConnectionResetError
    file, *descriptors = array.array("i", attached[0][2])
    try:
        return marshal.loads(os.pread(file, os.fstat(file).st_size, 0)), descriptors
    finally:
        os.close(file)
