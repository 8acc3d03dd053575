"""The `sandyard` command. It imports only the module of the command that was asked for."""

import os
import sys
from typing import NoReturn

from sandyard.cli.table import COMMANDS

FAILED = 1
USAGE = 2
TIMED_OUT = 124
#: For commands that otherwise exit with the code of the command that they ran.
SANDYARD_FAILED = 125

_OPTIONS_HELP = """
Options, before or after the command:
  --address ADDRESS  unix:///PATH, HOST:PORT or tls://HOST:PORT  [SANDYARD_ADDRESS]
  --token TOKEN      Needed over TCP  [SANDYARD_TOKEN]
  --state-dir DIR    The server's state folder, which holds its socket  [SANDYARD_STATE_DIR]
  --version          Print the version

`sandyard COMMAND --help` says more. To begin: sandyard run -- python3 -c 'print(6 * 7)'"""


def main() -> NoReturn:
    # gRPC would write its own account of each failed handshake between the command's output.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    _fill_closed_descriptors()
    try:
        code = _dispatch(sys.argv[1:])
        if sys.stdout:
            sys.stdout.flush()
    except KeyboardInterrupt:
        code = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        code = 141
    sys.exit(code)


def _fill_closed_descriptors() -> None:
    """After `>&-`, the connection to the server would otherwise become stdout."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def _dispatch(words: list[str]) -> int:
    leading: list[str] = []
    while words and words[0].startswith("-"):
        flag = words.pop(0)
        if flag in ("-h", "--help"):
            print(_help())
            return 0
        if flag == "--version":
            import sandyard

            print(f"sandyard {getattr(sandyard, '__version__')}")  # noqa: B009
            return 0
        takes_value = "=" not in flag and words and words[0] not in _summaries()
        leading += [flag, words.pop(0)] if takes_value else [flag]
    if not words or words == ["help"]:
        print(_help(), file=sys.stdout if words else sys.stderr)
        return 0 if words else USAGE
    name, *arguments = [*words[1:], "--help"] if words[0] == "help" else words
    for section in COMMANDS.values():
        if name in section:
            from sandyard.cli.loader import run_command

            return run_command(name, section[name][0], leading, arguments)
    from difflib import get_close_matches

    hint = "".join(f" Did you mean `{match}`?" for match in get_close_matches(name, _summaries(), 1))
    print(f"sandyard: there is no command {name!r}.{hint} See `sandyard --help`.", file=sys.stderr)
    return USAGE


def _summaries() -> dict[str, str]:
    return {name: summary for section in COMMANDS.values() for name, (_, summary) in section.items()}


def _help() -> str:
    lines = ["Usage: sandyard [OPTIONS] COMMAND [ARGS]...", "", "Isolated sandboxes for commands and agents."]
    for title, section in COMMANDS.items():
        lines += ["", f"{title}:", *(f"  {name:<10} {summary}" for name, (_, summary) in section.items())]
    return "\n".join([*lines, _OPTIONS_HELP])
