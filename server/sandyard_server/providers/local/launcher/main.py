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
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from . import linux, parcels, saving, trees
from .launch import Launcher
from .plan import OK, Refusal, Setup, has_requested_trees

_SET_CHILD_SUBREAPER, _NO_NEW_PRIVS = 36, 38
#: A spare is made after this long with no launch, so that the last one's first command has the machine.
_QUIET_MILLISECONDS = 40


def main() -> None:
    """Standard input is a packet socket. The server maps this process's ids, then sends the Setup.

    Launches come over that socket, and all other jobs over one that comes with the Setup.
    """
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
    setup, (chores,) = parcels.receive(control)
    _prepare_process()
    # Every sandbox inherits both.
    linux.prctl(_NO_NEW_PRIVS, 1)
    linux.load_seccomp(setup["seccomp"][0])
    gc.freeze()
    # Removing files waits on the disk, so a second process does all but the launches.
    is_janitor = linux.clone(0) == 0
    if is_janitor:
        linux.die_with_parent()
        os.dup2(chores, 0)
    os.close(chores)
    if is_janitor:
        _do_chores(control, setup)
    else:
        _do_launches(control, Launcher(setup, _finish))


def _do_launches(control: socket.socket, launcher: Launcher) -> None:
    busy = select.poll()
    busy.register(control, select.POLLIN)
    for _, (plan,), reply in _requests(control):
        if has_requested_trees(plan):
            _in_a_fork(reply, partial(launcher.launch, plan, reply))
        else:
            try:
                launcher.launch(plan, reply)
            except Exception as error:
                _send(reply, _describe(error))
        os.close(reply)
        if launcher.wants_spare and not busy.poll(_QUIET_MILLISECONDS):
            launcher.make_spare()


def _do_chores(control: socket.socket, setup: Setup) -> None:
    jobs: dict[str, Callable[..., Any]] = {
        "remove": _remove,
        "sync": linux.sync_file_system,
        "save": partial(saving.save, setup),
    }

    def answer(job: str, arguments: tuple[Any, ...], reply: int) -> None:
        _send(reply, OK + marshal.dumps(jobs[job](*arguments)))

    for job, arguments, reply in _requests(control):
        if job == "remove" and _removed_quickly(*arguments):
            _send(reply, OK + marshal.dumps(None))
        else:
            _in_a_fork(reply, partial(answer, job, arguments, reply))
        os.close(reply)


def _requests(control: socket.socket) -> Iterator[tuple[str, tuple[Any, ...], int]]:
    hung_up = select.poll()
    hung_up.register(control, select.POLLRDHUP)
    while True:
        (job, arguments), (reply,) = parcels.receive(control)
        # What a dead server left in the queue must not race with its successor.
        if hung_up.poll(0):
            return
        yield job, arguments, reply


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


def _in_a_fork(reply: int, work: Callable[[], object]) -> None:
    """For a job that may be slow, or hang on a caller's mount."""
    try:
        if linux.clone(0) == 0:
            os.dup2(2, 0)
            linux.die_with_parent()
            _finish(reply, work)
    except OSError as error:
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
