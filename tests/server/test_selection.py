"""Choosing a provider, and profiles."""

import pytest

import sandyard
from harness import Server

CONFIG = {
    "providers": {"second": {"type": "local"}},
    "sandboxes": {"prefer": ["second"]},
    "profiles": {
        "plain": {"env": {"A": "profile", "B": "profile"}, "ttl": 90.5, "main": {"argv": ["sleep", "300"]}},
    },
}


@pytest.fixture(scope="module")
def two():
    with Server(CONFIG) as server:
        yield server.client()


def test_the_requests_preference_beats_the_operators(two):
    assert [info.name for info in two.providers()] == ["second", "local"]
    assert two.create().info.provider == "second"
    assert two.create(prefer=["absent", "local"]).info.provider == "local"


def test_a_refusal_lists_each_provider_with_what_it_lacks(two):
    before = two.count()
    with pytest.raises(sandyard.Unsupported) as error:
        two.create(isolation=["lightweight_vm"], require=["docker_engine"])
    for name in ("second", "local"):
        assert (
            f"{name} has isolation sandbox, which the request does not accept, and lacks docker_engine"
            in str(error.value)
        )
    assert two.count() == before


def test_a_request_is_laid_over_its_profile(two):
    box = two.create(profile="plain", env={"B": "request"}, main=["sleep", "200"])
    assert box.exec("echo $A $B").stdout == b"profile request\n"
    assert (box.info.spec.main.argv, box.info.spec.ttl.ToMilliseconds()) == (["sleep", "200"], 90_500)
    assert two.create(profile="plain", ttl=30).info.spec.ttl.ToMilliseconds() == 30_000


def test_the_operators_minimum_class_holds_even_for_a_named_provider(new_server):
    yard = new_server({"sandboxes": {"minimum_isolation": "container"}}).client()
    with pytest.raises(sandyard.Unsupported, match="below this server's minimum"):
        yard.create(provider="local")
