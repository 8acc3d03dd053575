"""The operator's tables and certificate files."""

import ssl

import pytest

from sandyard import FailedPrecondition, InvalidArgument
from sandyard_conformance.internet import Authority
from sandyard_server.network.settings import IngressSettings, NetworkSettings
from sandyard_server.network.trust import Roots
from sandyard_server.settings import parse_table


@pytest.mark.parametrize(
    ("model", "table", "message"),
    [
        (NetworkSettings, {"open_ranges": ["10.0.0.0/40"]}, "open_ranges"),
        (NetworkSettings, {"resolver": "dns.example"}, "an address and not a name"),
        (NetworkSettings, {"proxy": "socks5://me:hunter2@proxy.example"}, "must be http"),
        (NetworkSettings, {"proxy": "http://me:hunter2@proxy.example:99999"}, "65535"),
        (NetworkSettings, {"proxy": "http://me:hunter2/x@proxy.example"}, "proxy"),
        (NetworkSettings, {"no_proxy": ["10.0.0.0/8"]}, "not ranges"),
        (IngressSettings, {"listen": "8700"}, "ADDRESS:PORT"),
        (IngressSettings, {"listen": "192.0.2.1:8700"}, "allow_plaintext"),
        (IngressSettings, {"listen": "[::]:8700", "allow_plaintext": True}, "public_url"),
        (IngressSettings, {"tls_key": "key.pem"}, "go together"),
    ],
)
def test_a_bad_table_says_what_is_wrong(model, table, message):
    with pytest.raises(InvalidArgument, match=message) as caught:
        parse_table("table", model, table)
    assert "hunter2" not in caught.value.message


def test_a_ca_file_is_read_in_any_usual_form_and_never_with_its_key(tmp_path):
    authority = Authority(tmp_path)
    pem = authority.file.read_text()
    forms = [
        pem.replace("\n", "\r\n").encode("utf-8-sig"),
        pem.encode("utf-16"),
        ssl.PEM_cert_to_DER_cert(pem),
    ]
    for content in forms:
        (tmp_path / "ca").write_bytes(content)
        assert Roots([tmp_path / "ca"]).extra.decode() == pem
    assert b"PRIVATE" not in Roots([authority.key_and_certificate("a.test")]).extra
    for content in (b"", b"not a certificate"):
        (tmp_path / "ca").write_bytes(content)
        with pytest.raises(FailedPrecondition, match="no valid certificate"):
            Roots([tmp_path / "ca"])
