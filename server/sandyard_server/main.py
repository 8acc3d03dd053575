"""What the CLI calls. Each loads the server only when called, so that importing this is cheap."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sandyard.errors import FailedPrecondition

_EMBEDDED_EXIT_SECONDS = 60


def serve(config_file: Path | None, overrides: Mapping[str, Any]) -> None:
    """Serves in this process until SIGINT or SIGTERM, and leaves the sandboxes running."""
    from sandyard_server import process

    process.serve(config_file, overrides)


def restore(archive: Path, state_dir: Path | None) -> None:
    """Unpacks a backup into an empty state folder."""
    from sandyard_server.operations import restore

    restore.restore(archive, state_dir)


@contextlib.contextmanager
def embedded(
    state_dir: Path | None = None, config_file: Path | None = None, overrides: Mapping[str, Any] | None = None
) -> Iterator[str]:
    """Runs a private server in a child process, and gives its address.

    It deletes the sandboxes that it made when the block ends, or this process dies.
    """
    order = {"config_file": config_file, "overrides": {"state_dir": state_dir, **(overrides or {})}}
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "sandyard_server.process"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # Ctrl-C at the terminal is for the caller's command.
        start_new_session=True,
        text=True,
    )
    assert child.stdin and child.stdout
    try:
        print(json.dumps(order, default=str), file=child.stdin, flush=True)
        answer = json.loads(child.stdout.readline() or "{}")
        if "address" not in answer:
            raise FailedPrecondition(answer.get("error", "the embedded server ended while starting"))
        yield answer["address"]
    finally:
        with contextlib.suppress(BrokenPipeError):
            child.stdin.close()
        child.stdout.close()
        try:
            child.wait(_EMBEDDED_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()
