"""Does one thing to several named resources."""

from collections.abc import Callable, Iterable

import typer

from sandyard.cli import FAILED
from sandyard.cli.output import note
from sandyard.errors import SandyardError, Unauthenticated, Unavailable


def for_each(names: Iterable[str], action: Callable[[str], object]) -> None:
    """Goes on past a failure, as `rm` does, and fails at the end."""
    failed = False
    for name in names:
        try:
            action(name)
        except SandyardError as error:
            if type(error) in (Unavailable, Unauthenticated):
                raise
            note(error.message)
            failed = True
    if failed:
        raise typer.Exit(FAILED)
