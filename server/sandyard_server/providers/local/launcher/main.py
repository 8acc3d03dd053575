"""Takes requests from the server until it goes away. Sandboxes do not depend on this process."""

import errno
import gc
import marshal
import os
import resource
import select
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from . import linux, saving, trees
from .launch import Launcher
from .plan import OK, Refusal, Setup

_SET_CHILD_SUBREAPER, _NO_NEW_PRIVS = 36, 38


def main() -> None:
    """Standard input is a packet socket. The server maps this process's ids, then sends the Setup."""
    # Some event loops let a child inherit descriptors, and none of those may reach a sandbox.
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2:
            os.closerange(descriptor, descriptor + 1)
    # A server that is killed resets the socket.
    with suppress(ConnectionError):
        _take_requests(socket.socket(fileno=0))


def _take_requests(control: socket.socket) -> None:
    if sys.argv[-1] == "unshare":
        try:
            linux.unshare(linux.NEWUSER)
        except OSError as error:
            control.send(_describe(error))
            return
    control.send(OK)
    first = control.recv(1 << 17)
    if not first:
        return
    setup: Setup = marshal.loads(first)
    _prepare_process()
    # Every sandbox inherits both.
    linux.prctl(_NO_NEW_PRIVS, 1)
    linux.load_seccomp(setup["seccomp"][0])
    launcher = Launcher(setup, _finish)
    jobs: dict[str, Callable[..., object]] = {
        "launch": launcher.launch,
        "remove": _remove,
        "sync": linux.sync_file_system,
        "save": lambda *arguments: saving.save(setup, *arguments),
    }
    hung_up = select.poll()
    hung_up.register(control, select.POLLRDHUP)
    gc.freeze()
    while True:
        _, descriptors, _, _ = socket.recv_fds(control, 1, 2)
        # What a dead server left in the queue must not race with its successor.
        if len(descriptors) != 2 or hung_up.poll(0):
            return
        request, reply = descriptors
        os.set_inheritable(reply, False)
        job, arguments = marshal.loads(os.pread(request, os.fstat(request).st_size, 0))
        os.close(request)
        _serve(job, jobs[job], arguments, reply)
        os.close(reply)


def _prepare_process() -> None:
    with suppress(PermissionError):
        os.setgroups([])
    os.umask(0o022)
    sys.setrecursionlimit(4 * trees.MAX_DEPTH)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))
    linux.prctl(_SET_CHILD_SUBREAPER, 1)
    # Whatever the server ignored or blocked would otherwise reach every command.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)


def _serve(name: str, job: Callable[..., Any], arguments: tuple[Any, ...], reply: int) -> None:
    """A job that may be slow, or hang on a caller's mount, gets a process of its own."""

    def work() -> None:
        if name == "launch":
            job(*arguments, reply)
        else:
            _send(reply, OK + marshal.dumps(job(*arguments)))

    try:
        if name == "launch" and not any(tree["requested"] for tree in arguments[0]["trees"]):
            work()
        elif name == "remove" and _removed_quickly(*arguments):
            _send(reply, OK + marshal.dumps(None))
        elif linux.clone(0) == 0:
            os.dup2(2, 0)
            linux.die_with_parent()
            _finish(reply, work)
    except Exception as error:
        _send(reply, _describe(error))


def _finish(reply: int, work: Callable[[], object]) -> NoReturn:
    """Ends a child, which must never return into its parent's loop."""
    try:
        work()
    except BaseException as error:
        _send(reply, _describe(error))
    finally:
        os._exit(0)


def _remove(cgroups: list[str], paths: list[str]) -> None:
    for cgroup in cgroups:
        linux.remove_cgroup(cgroup)
    for path in paths:
        trees.remove(path)


def _removed_quickly(cgroups: list[str], paths: list[str]) -> bool:
    """For most sandboxes a fork would cost more than the removal does."""
    try:
        for cgroup in cgroups:
            with suppress(FileNotFoundError):
                os.rmdir(cgroup)
        for path in paths:
            trees.remove(path, only_if_quick=True)
    except OSError:
        return False
    return True


def _send(reply: int, data: bytes) -> None:
    with suppress(BrokenPipeError):
        while data:
            data = data[os.write(reply, data) :]


def _describe(error: BaseException) -> bytes:
    """A failure is `@field`, or the name of an error number, then a space and text."""
    if isinstance(error, Refusal):
        text = "@{} {}".format(*error.args)
    elif isinstance(error, OSError) and error.errno:
        text = f"{errno.errorcode[error.errno]} {error.filename or 'a system call'}: {error.strerror}"
    else:
        text = f"EIO {error!r}"
    return text.encode(errors="backslashreplace")[:2000]
