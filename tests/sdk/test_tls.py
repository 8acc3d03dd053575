"""TLS and client certificates, against a server that needs both."""

import datetime

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import sandyard
from harness import Server
from sandyard import TLS

TOKEN = "a-token-that-is-long-enough-for-any-server"


def issue(folder, name, issuer=None):
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    issuer_name, issuer_key = issuer or (subject, key)
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(
            issuer_name, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        .add_extension(x509.BasicConstraints(ca=issuer is None, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(f"{name}.test")]), critical=False)
        .sign(issuer_key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (folder / f"{name}.pem").write_bytes(certificate.public_bytes(pem))
    (folder / f"{name}.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return subject, key


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    authority = issue(folder, "ca")
    issue(folder, "server", authority)
    issue(folder, "client", authority)
    issue(folder, "other")
    return folder


@pytest.fixture(scope="module")
def secure(pems):
    tls = {"certificate": pems / "server.pem", "key": pems / "server.key", "client_ca": pems / "ca.pem"}
    with Server({"tls": tls, "token": TOKEN}, args=["--listen", "127.0.0.1:0"]) as server:
        server.tcp = next(a for a in server.addresses if not a.startswith("unix")).rpartition("/")[2]
        yield server


@pytest.fixture
def good(pems):
    return {
        "ca": pems / "ca.pem",
        "certificate": pems / "client.pem",
        "key": pems / "client.key",
        "server_name": "server.test",
    }


def test_mutual_tls_with_a_token(connect, secure, good):
    assert connect(secure.tcp, TOKEN, tls=TLS(**good)).count() == 0
    with pytest.raises(sandyard.Unauthenticated, match="SANDYARD_TOKEN"):
        connect(secure.tcp, "", tls=TLS(**good)).count()


def test_the_cli_takes_the_same_as_flags(secure, good):
    flags = [word for name, value in good.items() for word in (f"--tls-{name.replace('_', '-')}", value)]
    done = secure.cli("--address", f"tls://{secure.tcp}", "ls", "--json", "--token", TOKEN, *flags)
    assert (done.stdout, done.stderr) == (b"[]\n", b"")


def test_each_mistake_says_what_to_check(secure, good, pems):
    for tls, advice in (
        (TLS(**{**good, "ca": pems / "other.pem"}), "Check the CA"),
        (TLS(**{**good, "server_name": "other.test"}), "server's name"),
        (TLS(**{**good, "certificate": None, "key": None}), "client certificate"),
        (False, "tls://"),
    ):
        with (
            sandyard.Client(secure.tcp, TOKEN, tls=tls) as yard,
            pytest.raises(sandyard.Unavailable, match=advice),
        ):
            yard.count()
