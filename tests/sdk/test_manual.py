"""The manual's examples run, and it names every option."""

import re

import pytest

from harness import REPOSITORY
from sandyard import SandboxOptions

MANUAL = (REPOSITORY / "docs/python.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```", MANUAL, re.S)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_examples_run(server, yard, example, monkeypatch):
    monkeypatch.setenv("SANDYARD_ADDRESS", server.address)
    before = yard.count(states=["deleted"])
    exec(example, {})
    assert yard.count(states=["deleted"]) == before + 1


def test_every_option_of_create_is_named():
    assert [name for name in SandboxOptions.__annotations__ if not re.search(f"`{name}[`=]", MANUAL)] == []
