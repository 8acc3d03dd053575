"""Addresses, entries and policies, as pure functions."""

from ipaddress import ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandyard import InvalidArgument
from sandyard.v1 import network_pb2
from sandyard.v1.network_pb2 import NetworkPolicy
from sandyard_server.addresses import parse_address, why_closed
from sandyard_server.network import direct
from sandyard_server.network.policy import NOTHING, Policy, Protocol, canonical_entry, canonicalize, within


def canonical(*allow, **fields):
    policy = NetworkPolicy(allow=allow, **fields)
    canonicalize("network", policy)
    return policy


@pytest.mark.parametrize(
    "text",
    """127.0.0.1 127.255.255.254 0.0.0.0 10.1.2.3 172.31.255.255 192.168.0.1 100.100.100.200 169.254.169.254
    168.63.129.16 224.0.0.1 255.255.255.255 198.18.0.1 :: ::1 [::1] fe80::1 fe80::1%eth0 fd00:ec2::254 fec0::1
    ff02::1 ::ffff:10.0.0.1 ::ffff:7f00:1 ::10.0.0.1 ::ffff:0:10.0.0.1 64:ff9b::169.254.169.254
    64:ff9b:1::8.8.8.8 2002:a00:1::1 2001:0:4136:e378:8000:63bf:3fff:fdd2 2600::5efe:10.0.0.1""".split(),  # noqa: SIM905
)
def test_closed_addresses(text):
    assert why_closed(parse_address(text))


@pytest.mark.parametrize(
    "text",
    [
        "8.8.8.8",
        "172.32.0.1",
        "100.128.0.1",
        "2600::1",
        "::ffff:8.8.8.8",
        "64:ff9b::8.8.8.8",
        "2002:808:808::1",
    ],
)
def test_public_addresses(text):
    assert why_closed(parse_address(text)) is None


def test_the_operator_opens_a_range_in_each_of_its_forms_and_no_more():
    opened = [ip_network("10.1.0.0/16")]
    for text in ("10.1.2.3", "::ffff:10.1.2.3", "64:ff9b::10.1.2.3"):
        assert why_closed(parse_address(text), opened) is None
    assert why_closed(parse_address("10.2.0.1"), opened) == "a private address"


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        (" API.Example.COM. ", "api.example.com"),
        ("HTTPS://example.com:443/", "https://example.com"),
        ("http://example.com:8080", "http://example.com:8080"),
        ("wss://example.com", "https://example.com"),
        ("tcp://db.example.com:05432", "db.example.com:5432"),
        ("postgres://db.example.com:5432", "db.example.com:5432"),
        ("*.Bücher.example", "*.xn--bcher-kva.example"),
        ("faß.example", "xn--fa-hia.example"),
        ("example。com", "example.com"),
        ("under_score.example", "under_score.example"),
        ("192.0.2.77/24", "192.0.2.0/24"),
        ("192.0.2.0/255.255.255.0", "192.0.2.0/24"),
        ("2001:DB8::/32", "2001:db8::/32"),
        ("2001:db8:0::1", "[2001:db8::1]"),
        ("[::ffff:192.0.2.1]:22", "192.0.2.1:22"),
    ],
)
def test_entries_have_one_form(typed, stored):
    assert canonical_entry(typed) == stored


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("*", "open network mode"),
        ("https://example.com/v1?key=hunter2", "write https://example.com$"),
        ("https://me:hunter2@example.com", "only the host"),
        (".example.com", r"\*.example.com"),
        ("api.*.example.com", r"\*.example.com"),
        ("a.example, b.example", "entry of its own"),
        ("example.com:0", "1 to 65535"),
        ("example.com:65536", "1 to 65535"),
        ("tcp://example.com", "example.com:PORT"),
        ("udp://example.com:53", "only TCP"),
        ("10.0.0.0/33", "CIDR"),
        ("2130706433", "four numbers"),
        ("0x7f.1", "four numbers"),
        ("a..example", "not a host name"),
        ("a" * 64 + ".example", "not a host name"),
        ("", "no host"),
        ("a" * 513, "limit is 512"),
    ],
)
def test_a_bad_entry_is_told_what_to_write(typed, advice):
    with pytest.raises(InvalidArgument, match=advice) as caught:
        canonical("good.example", typed)
    assert caught.value.details["field"] == "network.allow[1]"
    assert "hunter2" not in caught.value.message


@given(
    st.lists(
        st.sampled_from([*"aZ1.:/*[]-% ü\n", "http://", "tcp://", "::", "80", "10.0.0.1", "/8"]), max_size=8
    ).map("".join)
)
def test_any_text_is_refused_or_reaches_a_form_that_stays(text):
    try:
        policy = canonical(text)
    except InvalidArgument:
        return
    assert canonical(*policy.allow) == policy
    assert within(policy, policy)


def test_modes_follow_from_entries():
    assert canonical().mode == canonical(mode="NETWORK_MODE_ALLOWLIST").mode == network_pb2.NETWORK_MODE_NONE
    assert canonical("b.test", "A.test", "a.test.") == NetworkPolicy(
        mode="NETWORK_MODE_ALLOWLIST", allow=["a.test", "b.test"]
    )
    with pytest.raises(InvalidArgument, match="must be empty"):
        canonical("a.test", mode="NETWORK_MODE_NONE")
    with pytest.raises(InvalidArgument, match="mode"):
        canonical(mode=9)


@pytest.mark.parametrize(
    ("host", "port", "allowed"),
    [
        ("a.test", 443, Protocol.TLS),
        ("a.test", 80, Protocol.HTTP),
        ("a.test", 22, NOTHING),
        ("x.a.test", 443, NOTHING),
        ("x.y.b.test", 443, Protocol.TLS),
        ("x.b.test", 80, NOTHING),
        ("b.test", 443, NOTHING),
        ("xb.test", 443, NOTHING),
        ("db.test", 5432, Protocol.ANY),
        ("192.0.2.9", 22, Protocol.ANY),
        ("192.0.3.9", 22, NOTHING),
    ],
)
def test_what_a_policy_allows(host, port, allowed):
    policy = Policy(canonical("a.test", "https://*.b.test", "db.test:5432", "192.0.2.0/24"))
    assert policy.protocols(host, port) == allowed


def test_one_policy_within_another():
    wide = canonical("*.a.test", "192.0.2.0/24")
    assert within(canonical("https://x.a.test", "*.y.a.test", "192.0.2.128/25", "192.0.2.1:22"), wide)
    assert within(wide, canonical(mode="NETWORK_MODE_OPEN"))
    for entry in ("a.test", "*.test", "x.a.test:443", "192.0.2.0/23"):
        assert not within(canonical(entry), wide)
    assert not within(canonical(mode="NETWORK_MODE_OPEN"), wide)


def test_web_hosts_share_listeners_and_others_are_bounded():
    web = direct.plan(Policy(canonical(*(f"h{n}.test" for n in range(500)), "localhost", "*.x.test")), [])
    assert (len(web.doors), len(web.addresses), web.left_out) == (2, 500, [])
    raw = direct.plan(Policy(canonical(*(f"h{n}.test:22" for n in range(40)))), [])
    assert len(set(raw.addresses.values())) == len(raw.doors) == direct.MAX_LISTENERS
    assert len(raw.left_out) == 40 - direct.MAX_LISTENERS
