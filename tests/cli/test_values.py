"""What people type, and the table of commands."""

import pytest

from sandyard import InvalidArgument
from sandyard.cli import values
from sandyard.cli.loader import run_command
from sandyard.cli.table import COMMANDS


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        (".5", 0.5),
        ("250ms", 0.25),
        ("10M", 600),
        ("1h30m", 5400),
        ("1h 5 min", 3900),
        ("2d", 172800),
    ],
)
def test_times(text, seconds):
    assert values.duration(text, "--ttl") == seconds


@pytest.mark.parametrize(
    ("text", "size"), [("512", 512), ("512m", 512), ("1.5GiB", 1536), ("2 GB", 2048), ("1Gi", 1024)]
)
def test_sizes(text, size):
    assert values.mebibytes(text, "--memory") == size


@pytest.mark.parametrize("text", ["", "-1", "1,5", "1h30", "nan", "1e9", "5 apples", "512k"])
@pytest.mark.parametrize("read", [values.duration, values.mebibytes])
def test_what_is_unclear_is_refused(read, text):
    with pytest.raises(InvalidArgument, match="--flag"):
        read(text, "--flag")


def test_variables(monkeypatch):
    monkeypatch.setenv("HERE", "x=y")
    assert values.variables(["HERE", "EMPTY=", "A=b=c"]) == {"HERE": "x=y", "EMPTY": "", "A": "b=c"}
    with pytest.raises(InvalidArgument, match="NOT_SET_HERE"):
        values.variables(["NOT_SET_HERE"])


def test_a_value_in_place_of_a_secrets_name_is_not_repeated():
    assert values.secret_use("KEY,file=key.pem") == {"name": "KEY", "file": "key.pem"}
    for text in ("KEY=hunter2", "KEY,hunter2"):
        with pytest.raises(InvalidArgument) as caught:
            values.secret_use(text)
        assert "hunter2" not in caught.value.message


@pytest.mark.parametrize(
    ("name", "module"),
    [(name, module) for section in COMMANDS.values() for name, (module, _) in section.items()],
)
def test_every_command_has_help(name, module, capsys):
    assert run_command(name, module, [], ["--help"]) == 0
    assert f"sandyard {name}" in capsys.readouterr().out
