"""The server as a process: its lock, limits, signals and event loop."""

import asyncio
import contextlib
import ctypes
import gc
import json
import os
import resource
import signal
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import structlog
import uvloop

from sandyard.errors import ResourceExhausted, SandyardError
from sandyard.locations import default_address
from sandyard_server import assembly, log_setup, state_dir
from sandyard_server.assembly.app import App
from sandyard_server.caller import Caller, Role
from sandyard_server.settings import Settings, as_list

log = structlog.get_logger()

_MAX_EMBEDDED_AT_ONCE = 256


def serve(config_file: Path | None, overrides: Mapping[str, Any]) -> None:
    settings = _prepare(config_file, overrides)
    with state_dir.locked(settings.general.state_dir.expanduser()) as folder:
        uvloop.run(_serve(settings, folder))


async def _serve(settings: Settings, folder: Path) -> None:
    stop = _stop_event()
    extra = as_list(settings.general.listen or os.environ.get("SANDYARD_ADDRESS", ""))
    addresses = list(dict.fromkeys([default_address(folder), *extra]))
    async with assembly.running(settings, folder, addresses) as (_, bound):
        # What is loaded by now stays for good, so the collector need not walk it again.
        gc.freeze()
        with contextlib.suppress(OSError):
            await asyncio.to_thread((folder / state_dir.ADDRESSES).write_text, "\n".join(bound) + "\n")
        log.info("listening", addresses=bound, state_dir=str(folder))
        await stop.wait()
        log.info("shutting down; sandboxes keep running")
        await asyncio.to_thread((folder / state_dir.ADDRESSES).unlink, missing_ok=True)


def _prepare(config_file: Path | None, overrides: Mapping[str, Any]) -> Settings:
    settings = Settings(config_file, overrides)
    log_setup.configure(settings.general.log_level, settings.general.log_format)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    _keep_freed_buffers()
    return settings


def _keep_freed_buffers() -> None:
    """By default glibc maps and unmaps each large message's buffer, and every page then faults anew."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_threshold, 4 << 20)
        mallopt(trim_threshold, 16 << 20)


def _stop_event() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def _embed() -> None:
    """Takes its orders from stdin, answers on stdout, and ends when stdin does."""
    order = json.loads(sys.stdin.readline())
    config_file = Path(order["config_file"]) if order["config_file"] else None
    try:
        settings = _prepare(config_file, {"log_level": "error", **order["overrides"]})
        with contextlib.ExitStack() as stack:
            folder = _lock_any(settings.general.state_dir.expanduser(), stack)
            private = stack.enter_context(tempfile.TemporaryDirectory(prefix="sandyard-", dir="/tmp"))
            uvloop.run(_serve_embedded(settings, folder, f"unix://{private}/socket"))
    except SandyardError as error:
        print(json.dumps({"error": error.message}), flush=True)


def _lock_any(home: Path, stack: contextlib.ExitStack) -> Path:
    """Prefers the state folder itself, which has the user's images and secrets. Others at once get spares."""
    for folder in (home, *(home / "embedded" / str(number) for number in range(1, _MAX_EMBEDDED_AT_ONCE))):
        with contextlib.suppress(state_dir.StateDirInUse):
            return stack.enter_context(state_dir.locked(folder))
    raise ResourceExhausted("too many embedded servers run at once; start one with `sandyard serve`")


async def _serve_embedded(settings: Settings, folder: Path, address: str) -> None:
    stop, loop, since = _stop_event(), asyncio.get_running_loop(), time.time_ns()
    loop.add_reader(sys.stdin.fileno(), stop.set)
    async with assembly.running(settings, folder, [address]) as (app, _):
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps({"address": address}), flush=True)
        await stop.wait()
        loop.remove_reader(sys.stdin.fileno())
        await _delete_newer_than(app, since)


async def _delete_newer_than(app: App, since_ns: int) -> None:
    for entry in app.sandboxes.roster:
        if entry.sandbox.create_time.ToNanoseconds() >= since_ns:
            with contextlib.suppress(SandyardError):
                await app.sandboxes.delete(
                    Caller(entry.sandbox.tenant, Role.ADMIN, "socket"), entry.sandbox.id
                )


if __name__ == "__main__":
    _embed()
