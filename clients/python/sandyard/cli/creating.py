"""Makes a sandbox from flags, and shows a person what a slow create is doing."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from sandyard.cli.output import printable
from sandyard.errors import SandyardError

if TYPE_CHECKING:
    from sandyard import Client

_SLOW_SECONDS = 0.7


@contextmanager
def showing_progress(yard: Client, image: str | None) -> Iterator[None]:
    """On a terminal, shows the log of the sandbox that is being made from `image`."""
    if not os.isatty(2):
        yield
        return
    done = threading.Event()

    def show() -> None:
        if done.wait(_SLOW_SECONDS):
            return
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status("Making the sandbox") as status, suppress(SandyardError):
            # The id comes only with the reply, but any create from the same image shares its pull.
            making = [box for box in yard.list(states=["creating"]) if image and box.info.spec.image == image]
            while not done.is_set():
                for entry in making[0].logs(tail=1) if making else ():
                    if entry.event.kind == "progress":
                        status.update(Text(printable(entry.event.message)))
                done.wait(0.3)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(2)
