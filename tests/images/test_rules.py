"""References and address rules, as pure functions."""

from ipaddress import ip_address

import pytest
from hypothesis import given, strategies

from sandyard import InvalidArgument
from sandyard_server.images.fetcher import refusal
from sandyard_server.images.reference import parse, shorten

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("text", "full", "short"),
    [
        ("python", "docker.io/library/python:latest", "python:latest"),
        ("index.docker.io/python:3.12-slim", "docker.io/library/python:3.12-slim", "python:3.12-slim"),
        ("team/a__b.c--d:V_1", "docker.io/team/a__b.c--d:V_1", "team/a__b.c--d:V_1"),
        ("localhost/a", "localhost/a:latest", "localhost/a:latest"),
        ("localhost:5000", "docker.io/library/localhost:5000", "localhost:5000"),
        ("docker.io/a.b/c:1", "docker.io/a.b/c:1", "docker.io/a.b/c:1"),
        (f"[::1]:5000/a:1@{DIGEST}", f"[::1]:5000/a@{DIGEST}", f"[::1]:5000/a@{DIGEST}"),
    ],
)
def test_a_reference_has_one_full_form(text, full, short):
    assert (str(parse(text)), shorten(full, "docker.io")) == (full, short)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "A",
        "a:",
        "a b",
        "a\n",
        "a/../b",
        "https://r.test/a",
        "r.test:99999/a",
        "u:p@r.test/a",
        "a@sha256:1",
        "a?x",
        "a" * 256,
    ],
)
def test_a_malformed_reference_names_the_field(text):
    with pytest.raises(InvalidArgument, match=r"^image: "):
        parse(text)


@given(strategies.text("ab1./:_-@", max_size=14))
def test_whatever_parses_means_the_same_in_full_and_in_short(text):
    try:
        reference = parse(text)
    except InvalidArgument:
        return
    assert parse(str(reference)) == parse(shorten(str(reference), "docker.io")) == reference


@pytest.mark.parametrize(
    ("address", "unlisted", "listed"),
    [
        ("1.1.1.1", True, True),
        ("10.0.0.1", False, True),
        ("::ffff:127.0.0.1", False, True),
        ("169.254.0.1", False, False),
    ],
)
def test_only_a_listed_registry_may_be_internal_and_none_link_local(address, unlisted, listed):
    assert [refusal(ip_address(address), each) is None for each in (False, True)] == [unlisted, listed]
