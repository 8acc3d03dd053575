"""A sandbox that lasts as long as one run of the program, as for `run` and `mcp`."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from sandyard.cli.connection import connect_or_embed
from sandyard.cli.creating import showing_progress
from sandyard.cli.options import SandboxFlags
from sandyard.errors import SandyardError

if TYPE_CHECKING:
    from sandyard import Client, Sandbox

_LEASE_SECONDS = 3600


def interrupt_on_termination() -> None:
    """Has TERM and HUP unwind like Ctrl-C, so that clean-up runs."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


@contextmanager
def throw_away(flags: SandboxFlags, config: Path | None) -> Iterator[tuple["Client", "Sandbox"]]:
    from sandyard._spec import make_spec

    spec = make_spec(flags.options())
    # With an embedded server the caller is the operator, so what it asks to mount is allowed.
    roots = [mount.host_path for mount in spec.mounts if mount.host_path]
    with connect_or_embed(config, {"workspace": {"host_roots": roots}} if roots else {}) as yard:
        with showing_progress(yard, flags.image):
            box = yard.create(spec=spec, manifest=flags.manifest)
        with box, _renewing(box, flags.ttl is None and flags.profile is None):
            yield yard, box


@contextmanager
def _renewing(box: "Sandbox", wanted: bool) -> Iterator[None]:
    """Keeps a sandbox past its default lifetime, which still ends it if this process is killed."""
    done = threading.Event()
    lifetime = box.info.spec.ttl.ToSeconds() or _LEASE_SECONDS

    def renew() -> None:
        while not done.wait(lifetime / 4):
            with suppress(SandyardError):
                box.update(ttl=lifetime)

    if wanted:
        threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        done.set()
