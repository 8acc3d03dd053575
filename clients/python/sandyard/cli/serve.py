"""`sandyard serve`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

app = typer.Typer()


@app.command()
def serve(
    listen: Annotated[
        list[str] | None, Option(metavar="ADDRESS", help="unix:///PATH or HOST:PORT. May be repeated.")
    ] = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="A TOML config file.")] = None,
    state_dir: Annotated[Path | None, Option(metavar="DIR", help="Also SANDYARD_STATE_DIR.")] = None,
    token: Annotated[str | None, Option(help="An admin token for TCP. Prefer SANDYARD_TOKEN.")] = None,
    enable: Annotated[
        list[str] | None, Option(metavar="PROVIDER", help="A provider to use. May be repeated.")
    ] = None,
    insecure: Annotated[bool, Option("--insecure", help="Listen beyond loopback without TLS.")] = False,
    log_level: Annotated[str | None, Option(metavar="LEVEL", help="debug, info, warning or error.")] = None,
    log_format: Annotated[str | None, Option(metavar="FORMAT", help="auto, console or json.")] = None,
) -> None:
    """Run the server. Sandboxes keep running when it stops."""
    from sandyard_server.main import serve

    flags = {
        "listen": listen,
        "state_dir": state_dir,
        "token": token,
        "enable": enable,
        "insecure": insecure,
        "log_level": log_level,
        "log_format": log_format,
    }
    serve(config, {name: value for name, value in flags.items() if value})
