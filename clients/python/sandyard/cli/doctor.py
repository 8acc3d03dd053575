"""`sandyard doctor` and `providers`."""

import shutil
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sandyard._fields import enum_word, enum_words
from sandyard.cli import FAILED, output
from sandyard.cli.connection import connect, connect_or_embed
from sandyard.cli.output import AsJson
from sandyard.v1.provider_pb2 import Capability, IsolationClass

if TYPE_CHECKING:
    from sandyard.v1.provider_pb2 import ProviderInfo

app = typer.Typer()


@app.command()
def doctor(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The config of an embedded server.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say what each provider can enforce here, and how to fix what it cannot. Needs no server."""
    with connect_or_embed(config, {}) as yard:
        found = yard.providers()
    if as_json:
        output.print_json(found)
    else:
        print("\n\n".join(map(_diagnosis, found)))
    if not any(provider.healthy for provider in found):
        output.note("no provider can make sandboxes here")
        raise typer.Exit(FAILED)


@app.command()
def providers(as_json: AsJson = False) -> None:
    """List the providers in order of preference, and what each enforces or offers."""
    with connect() as yard:
        found = yard.providers()
    if as_json:
        output.print_json(found)
        return
    rows = [
        ["healthy", *("yes" if provider.healthy else "no" for provider in found)],
        ["isolation", *(enum_word(IsolationClass, provider.isolation) for provider in found)],
    ]
    for word, number in enum_words(Capability).items():
        rows.append(
            [word, *("yes" if number in p.capabilities else "waived" * (number in p.waived) for p in found)]
        )
    output.print_table(["provider", *(provider.name for provider in found)], rows)


def _diagnosis(provider: "ProviderInfo") -> str:
    if not provider.healthy:
        return "\n".join([f"{provider.name}: not usable", _item("problem", provider.problem)])
    lines = [f"{provider.name}: ready, isolation class {enum_word(IsolationClass, provider.isolation)}"]
    fixable: dict[str, list[int]] = {}
    for gap in provider.gaps:
        fixable.setdefault(gap.advice, []).append(gap.capability)
    known = {*provider.capabilities, *provider.waived, *(gap.capability for gap in provider.gaps)}
    for title, numbers in (
        ("has", list(provider.capabilities)),
        ("waived", list(provider.waived)),
        ("absent", [number for number in enum_words(Capability).values() if number not in known]),
    ):
        if numbers:
            lines.append(_item(title, _names(numbers)))
    for advice, numbers in fixable.items():
        lines += [_item("lacks", _names(numbers)), _item("", advice)]
    return "\n".join(lines)


def _names(numbers: Iterable[int]) -> str:
    return ", ".join(enum_word(Capability, number) for number in sorted(numbers))


def _item(title: str, text: str) -> str:
    width = max(min(shutil.get_terminal_size().columns, 110), 40)
    return textwrap.fill(
        output.printable(text, keep="\n"),
        width,
        initial_indent=f"  {title:<8}",
        subsequent_indent=" " * 10,
        break_long_words=False,
        break_on_hyphens=False,
    )
