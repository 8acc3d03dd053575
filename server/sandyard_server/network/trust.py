"""Which certificates the server trusts, and the CA with which it stands in for a secret's hosts."""

import asyncio
import os
import re
import ssl
import tempfile
import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from sandyard.errors import FailedPrecondition
from sandyard_server.addresses import parse_address
from sandyard_server.secrets import Vault

if TYPE_CHECKING:
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey

_PEM_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
_LEAF_DAYS = 7
_CACHED_LEAVES = 512


class Roots:
    """The host's CAs and the operator's extra ones. The constructor reads files."""

    def __init__(self, extra_files: Sequence[Path]) -> None:
        self.extra = b"".join(map(_read_certificates, extra_files))
        self._context: ssl.SSLContext | None = None

    @cached_property
    def public(self) -> bytes:
        """Blocks."""
        import certifi

        path = Path(ssl.get_default_verify_paths().cafile or certifi.where())
        return _certificates_in(path.read_bytes())

    async def client_context(self) -> ssl.SSLContext:
        if self._context is None:
            self._context = await asyncio.to_thread(self._make_context)
        return self._context

    def _make_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.load_verify_locations(cadata=(self.public + self.extra).decode())
        context.set_alpn_protocols(["http/1.1"])
        return context


class Authority:
    """Its key is derived from the vault's, so it is stored nowhere and outlives every restart."""

    def __init__(self, vault: Vault) -> None:
        self._seed = vault.derive("interception CA")
        self._leaves: dict[str, tuple[float, ssl.SSLContext]] = {}

    @cached_property
    def certificate(self) -> bytes:
        """In PEM. Blocks. Its signature differs from run to run, but its name and key never do."""
        from cryptography import x509

        usage = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        start = datetime(2020, 1, 1, tzinfo=UTC)
        extensions = [(x509.BasicConstraints(ca=True, path_length=0), True), (usage, True)]
        return self._issue(self._name, self._key, start, start.replace(year=2070), extensions)

    async def server_context(self, host: str) -> ssl.SSLContext:
        made, context = self._leaves.get(host, (0, None))
        if context is None or time.time() - made > 24 * 3600:
            context = await asyncio.to_thread(self._make_context, host)
            if len(self._leaves) >= _CACHED_LEAVES:
                del self._leaves[next(iter(self._leaves))]
            self._leaves[host] = time.time(), context
        return context

    @cached_property
    def _key(self) -> "EllipticCurvePrivateKey":
        from cryptography.hazmat.primitives.asymmetric import ec

        # 255 bits always lie below the curve's order.
        return ec.derive_private_key(int.from_bytes(self._seed) >> 1 | 1, ec.SECP256R1())

    @cached_property
    def _name(self) -> "x509.Name":
        from cryptography import x509

        identity = x509.SubjectKeyIdentifier.from_public_key(self._key.public_key()).digest[:6].hex()
        return x509.Name.from_rfc4514_string(f"CN=Sandyard egress CA {identity}")

    def _make_context(self, host: str) -> ssl.SSLContext:
        from cryptography import x509
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric import ec

        key = ec.generate_private_key(ec.SECP256R1())
        address = parse_address(host)
        names = [x509.DNSName(host) if address is None else x509.IPAddress(address)]
        extensions = [
            (x509.BasicConstraints(ca=False, path_length=None), True),
            (x509.SubjectAlternativeName(names), False),
            (x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH]), False),
        ]
        now = datetime.now(UTC)
        subject = x509.Name.from_rfc4514_string("O=Sandyard egress")
        leaf = self._issue(subject, key, now - timedelta(days=1), now + timedelta(_LEAF_DAYS), extensions)
        # ssl loads a key only from a file, so what touches the disk is encrypted.
        password = os.urandom(32).hex().encode()
        locked = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(password),
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        with tempfile.NamedTemporaryFile() as file:
            file.write(leaf + locked)
            file.flush()
            context.load_cert_chain(file.name, password=password)
        return context

    def _issue(
        self,
        subject: "x509.Name",
        key: "EllipticCurvePrivateKey",
        start: datetime,
        end: datetime,
        extensions: "Sequence[tuple[x509.ExtensionType, bool]]",
    ) -> bytes:
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization

        public = key.public_key()
        builder = (
            x509.CertificateBuilder()
            .issuer_name(self._name)
            .subject_name(subject)
            .public_key(public)
            .serial_number(x509.random_serial_number())
            .not_valid_before(start)
            .not_valid_after(end)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False)
        )
        for extension, critical in extensions:
            builder = builder.add_extension(extension, critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _certificates_in(text: bytes) -> bytes:
    """Leaves out everything else: a private key in the same file must not reach a sandbox."""
    return b"".join(block.replace(b"\r", b"") + b"\n" for block in _PEM_CERTIFICATE.findall(text))


def _read_certificates(path: Path) -> bytes:
    problem = "it holds no valid certificate in PEM or DER form"
    try:
        content = path.read_bytes()
        if content.startswith((b"\xff\xfe", b"\xfe\xff")):
            content = content.decode("utf-16").encode()
        pem = _certificates_in(content) or ssl.DER_cert_to_PEM_cert(content).encode()
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem.decode())
    except (ssl.SSLError, ValueError, TypeError):
        pass
    except OSError as error:
        problem = error.strerror or problem
    else:
        return pem
    raise FailedPrecondition(f"network.extra_ca_files: cannot use {path}: {problem}")
