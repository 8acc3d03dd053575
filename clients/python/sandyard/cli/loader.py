"""Runs one command, with the options that all share, and turns its failures into a line and a code."""

import os
import sys
import warnings
from functools import partial
from importlib import import_module
from typing import Any

import typer

from sandyard.cli import FAILED, SANDYARD_FAILED, USAGE
from sandyard.cli.connection import connection_parameters
from sandyard.cli.output import note
from sandyard.errors import SandyardError

_PASS_ON_EXIT_CODES = ("run", "exec", "attach")
_ARGUMENTS_BEFORE_COMMAND = {"run": 0, "exec": 1}


def run_command(name: str, module: str, leading: list[str], arguments: list[str]) -> int:
    failed = SANDYARD_FAILED if name in _PASS_ON_EXIT_CODES else FAILED
    warnings.showwarning = lambda message, *_, **__: note(str(message))
    try:
        command = _load(name, module)
        # Options from before the command's name belong to the subcommand, if there is one.
        split = 0
        if subcommands := getattr(command, "commands", None):
            default = getattr(import_module(f"sandyard.cli.{module}"), "DEFAULT_SUBCOMMAND", None)
            if default and arguments and arguments[0] not in (*subcommands, "-h", "--help"):
                arguments = [default, *arguments]
            split = 1
        words = [*arguments[:split], *leading, *arguments[split:]] if arguments or not split else ["--help"]
        if name in _ARGUMENTS_BEFORE_COMMAND:
            words = _mark_command(words, command, _ARGUMENTS_BEFORE_COMMAND[name])
        # Typer adds this option by itself, and loads pydantic for it.
        for each in (command, *(subcommands or {}).values()):
            each.add_help_option = "-h" in words or "--help" in words
        with command.make_context(f"sandyard {name}", words, help_option_names=["-h", "--help"]) as context:
            command.invoke(context)
    except typer.Exit as stop:
        return stop.exit_code
    except typer.Abort:
        return 130
    except typer.TyperException as error:
        note(f"{error.format_message().rstrip('.')}. See `sandyard {name} --help`.")
        return max(failed, USAGE)
    except SandyardError as error:
        note(error.message)
        return failed
    except BrokenPipeError:
        raise
    except OSError as error:
        note(f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else str(error))
        return failed
    except Exception as error:
        # A fault of the server's process belongs in its log, whole.
        if name == "serve" or os.environ.get("SANDYARD_DEBUG"):
            sys.excepthook(*sys.exc_info())  # type: ignore[arg-type, unused-ignore]
        note(f"internal error: {error!r}. SANDYARD_DEBUG=1 shows where.")
        return failed
    return 0


def _mark_command(words: list[str], command: Any, arguments: int) -> list[str]:
    """Adds a missing `--`, so that in `exec ID grep -i x` the flag is grep's."""
    valued = {
        flag for option in command.params if not getattr(option, "is_flag", True) for flag in option.opts
    }
    index = 0
    while index < len(words) and (word := words[index]) != "--":
        if word.startswith("--"):
            index += word in valued
        elif word.startswith("-"):
            # In a bundle such as `-itw DIR`, a flag with a value takes the rest, or the next word.
            taking = [at for at, letter in enumerate(word) if f"-{letter}" in valued]
            index += taking[:1] == [len(word) - 1]
        elif (arguments := arguments - 1) < 0:
            return [*words[:index], "--", *words[index:]]
        index += 1
    return words


def _load(name: str, module: str) -> Any:
    try:
        app: typer.Typer = import_module(f"sandyard.cli.{module}").app
    except ModuleNotFoundError as error:
        raise SandyardError(f"`{name}` needs the module {error.name}, which is not installed") from None
    app._add_completion = False
    command: Any = typer.main.get_command(app)
    command = getattr(command, "commands", {}).get(name, command)
    _prepare(command)
    return command


def _prepare(command: Any) -> None:
    if subcommands := getattr(command, "commands", None):
        for subcommand in subcommands.values():
            _prepare(subcommand)
        return
    if command.name != "serve":
        taken = {flag for parameter in command.params for flag in parameter.opts}
        command.params += [shared for shared in connection_parameters() if taken.isdisjoint(shared.opts)]
    for parameter in command.params:
        if hasattr(parameter, "get_runtime_param"):
            parameter.get_runtime_param = partial(_LazyConversion, parameter)


class _LazyConversion:
    """Typer converts every value with pydantic, whose import would double the start-up. Text needs none."""

    def __init__(self, parameter: Any) -> None:
        self._parameter = parameter

    def coerce(self, value: object, **context: Any) -> object:
        parameter = self._parameter
        if value is None:
            return () if parameter.multiple or parameter.nargs == -1 else None
        if value is parameter.default or parameter.type_descriptor.annotation in (str, list[str]):
            return list(value) if isinstance(value, tuple) else value
        return type(parameter).get_runtime_param(parameter).coerce(value, **context)
