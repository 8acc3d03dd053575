"""A throw-away certificate authority."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class Authority:
    def __init__(self, folder, name="ca"):
        self._folder = folder
        self._name = x509.Name.from_rfc4514_string(f"CN={name}")
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.certificate, _ = self._write(name, self._key, x509.BasicConstraints(ca=True, path_length=0))

    def issue(self, name):
        """Returns the files of a certificate for loopback, and of its key."""
        hosts = [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
        return self._write(name, ec.generate_private_key(ec.SECP256R1()), x509.SubjectAlternativeName(hosts))

    def _write(self, name, key, extension):
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        subject = x509.Name.from_rfc4514_string(f"CN={name}")
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        certificate = builder.add_extension(extension, critical=False).sign(self._key, hashes.SHA256())
        pem = serialization.Encoding.PEM
        files = self._folder / f"{name}.crt", self._folder / f"{name}.key"
        files[0].write_bytes(certificate.public_bytes(pem))
        files[1].write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )
        return files
