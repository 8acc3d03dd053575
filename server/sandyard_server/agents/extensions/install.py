"""Turns the install commands on a card into a command that installs and starts the agent."""

import shlex
import string
from collections.abc import Mapping
from dataclasses import dataclass

from sandyard.errors import Unsupported
from sandyard_server import checks
from sandyard_server.agents.a2a.card import Card, bad_card
from sandyard_server.agents.a2a.http import excerpt
from sandyard_server.agents.a2a.json_values import lenient, valid_text
from sandyard_server.agents.extensions.operations import uri_of

#: Runs each argument as a script of its own, under bash where there is one, and stops at the first failure.
_RUN_STEPS = 'shell=$(command -v bash || echo sh); for step do "$shell" -ec "$step" || exit; done'


@dataclass(frozen=True)
class Recipe:
    templates: list[str]
    port: int

    @classmethod
    def on(cls, card: Card, *, in_container: bool) -> "Recipe":
        params = card.extensions.get(uri_of("install"))
        if params is None:
            raise Unsupported(f"the agent's card does not advertise {uri_of('install')}")
        key = "install_commands" if in_container else "install_commands_host"
        templates = lenient(params, key, list)
        if not templates:
            raise Unsupported(
                f"the agent's card has no `{key}`; {'leave out' if in_container else 'name'} a container"
            )
        if len(templates) > 64 or not all(isinstance(template, str) for template in templates):
            raise bad_card(f"must hold at most 64 texts in `{key}`")
        port = lenient(params, "a2a_port", int)
        return cls([valid_text(template) for template in templates], port if 0 < port < 65536 else 0)

    def argv(self, values: Mapping[str, str]) -> list[str]:
        """Each value is quoted for the shell."""
        steps = [_fill(template, values) for template in self.templates]
        for step in steps:
            checks.text("the card's install command", step, checks.MAX_ARGUMENT)
        return ["/bin/sh", "-c", _RUN_STEPS, "install", *steps]


def _fill(template: str, values: Mapping[str, str]) -> str:
    try:
        pieces = list(string.Formatter().parse(template))
    except ValueError as error:
        raise bad_card(f"has an install command that is not a valid template: {error}") from None
    if unknown := sorted({name for _, name, _, _ in pieces if name is not None and name not in values}):
        raise Unsupported(
            f"the card's install commands need {excerpt(', '.join(unknown))}, "
            f"and this deploy has only {', '.join(values)}"
        )
    return "".join(
        literal + ("" if name is None else shlex.quote(values[name])) for literal, name, _, _ in pieces
    )
