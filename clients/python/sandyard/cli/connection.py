"""Finds the server, or starts an embedded one."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer
from typer.core import TyperOption

from sandyard.errors import InvalidArgument
from sandyard.locations import default_address, default_state_dir

if TYPE_CHECKING:
    from sandyard import Client

_SHARED = {
    "address": ("ADDRESS", "unix:///PATH, HOST:PORT or tls://HOST:PORT."),
    "token": ("TOKEN", "Other users can read flags; prefer the variable."),
    "state-dir": ("DIR", "The state folder of a server on this machine."),
    "tls-ca": ("FILE", "The authority that signed the server's certificate."),
    "tls-certificate": ("FILE", "A client certificate."),
    "tls-key": ("FILE", "Its key."),
    "tls-server-name": ("NAME", "The name in the server's certificate."),
}


@cache
def connection_parameters() -> list[TyperOption]:
    """Flags that set the variable of the same meaning, which is where the client looks."""

    def option(flag: str, metavar: str, text: str) -> TyperOption:
        variable = f"SANDYARD_{flag.upper().replace('-', '_')}"

        def remember(value: str | None) -> None:
            if value is not None:
                os.environ[variable] = value
                _given.add(flag)

        def holder(
            value: str | None = typer.Option(
                None,
                f"--{flag}",
                metavar=metavar,
                help=f"{text} Also {variable}.",
                callback=remember,
                expose_value=False,
                rich_help_panel="Connection",
            ),
        ) -> None: ...

        app = typer.Typer(add_completion=False)
        app.command()(holder)
        parameter = typer.main.get_command(app).params[0]
        assert isinstance(parameter, TyperOption)
        parameter.name = variable
        return parameter

    return [option(flag, *rest) for flag, rest in _SHARED.items()]


_given: set[str] = set()


def given_address() -> str | None:
    """The address that the user named. A flag beats a variable, so `--state-dir` beats SANDYARD_ADDRESS."""
    if "state-dir" in _given and "address" not in _given:
        return None
    return os.environ.get("SANDYARD_ADDRESS") or None


def connect() -> Client:
    """A client for the server that the flags and the environment name."""
    from sandyard import Client

    return Client(given_address() or default_address())


@contextmanager
def connect_or_embed(config_file: Path | None, overrides: dict[str, Any]) -> Iterator[Client]:
    """The same, but it starts a server for this command if given its config, or if none is named or runs."""
    from sandyard import Client

    if config_file and given_address():
        raise InvalidArgument.at("--config", "is for an embedded server, but an address is given")
    if given_address() or (config_file is None and _is_listening(default_address())):
        with connect() as yard:
            yield yard
        return
    from sandyard_server.main import embedded

    with embedded(default_state_dir(), config_file, overrides) as address, Client(address) as yard:
        yield yard


def _is_listening(address: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        return probe.connect_ex(address.removeprefix("unix://")) == 0
