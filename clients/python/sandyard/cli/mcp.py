"""`sandyard mcp`."""

import asyncio
import threading
from concurrent.futures import Future
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from sandyard.cli import values
from sandyard.cli.connection import connect
from sandyard.cli.options import SandboxFlags, with_sandbox_flags
from sandyard.cli.session import interrupt_on_termination, throw_away
from sandyard.errors import FailedPrecondition, InvalidArgument

app = typer.Typer()


@app.command()
@with_sandbox_flags
def mcp(
    flags: SandboxFlags,
    sandbox: Annotated[
        str | None, Option("--sandbox", metavar="SANDBOX", help="Use this sandbox, and keep it afterwards.")
    ] = None,
    max_output: Annotated[
        int, Option(metavar="CHARACTERS", min=100, max=1_000_000, help="The most that a tool returns.")
    ] = 20_000,
    max_timeout: Annotated[str, Option(metavar="TIME", help="The longest that a command may take.")] = "10m",
    config: Annotated[Path | None, Option(metavar="FILE", help="The config of an embedded server.")] = None,
) -> None:
    """Serve tools over stdio for one sandbox, which ends with the session. It needs no running server."""
    from sandyard._spec import make_spec

    if not (find_spec("mcp") and find_spec("mcp_types")):
        raise FailedPrecondition("`mcp` needs version 2 of the MCP package: pip install 'sandyard[mcp]'")
    if not (longest := values.duration(max_timeout, "--max-timeout")):
        raise InvalidArgument.at("--max-timeout", "must be above zero")
    interrupt_on_termination()
    if sandbox is not None:
        if make_spec(flags.options()).ByteSize() or flags.manifest or config:
            raise InvalidArgument.at("--sandbox", "takes no flags that describe a new sandbox")
        with connect() as yard:
            _serve(yard.address, yard.get(sandbox).id, max_output, longest)
        return
    with throw_away(flags, config) as (yard, box):
        _serve(yard.address, box.id, max_output, longest)


def _serve(address: str, sandbox_id: str, max_output: int, max_timeout: float) -> None:
    from sandyard import AsyncClient
    from sandyard.integrations.mcp import make_server

    async def serve() -> None:
        async with AsyncClient(address) as yard:
            box = await yard.get(sandbox_id)
            await make_server(box, max_output=max_output, max_timeout=max_timeout).run_stdio_async()

    def run() -> None:
        try:
            ended.set_result(asyncio.run(serve()))
        except BaseException as error:
            ended.set_exception(error)

    # A read of stdin cannot be cancelled, so this thread stays free to clean up after a signal.
    ended: Future[None] = Future()
    threading.Thread(target=run, daemon=True).start()
    ended.result()
