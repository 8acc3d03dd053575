"""Encryption at rest, under a key that the database does not hold.

A sealed value is a format byte (1), four bytes that identify the key, a 12-byte nonce, and AES-256-GCM
output. The place where it is stored is authenticated too, so rows cannot be swapped.
"""

import hmac
import os
from codecs import BOM_UTF8
from pathlib import Path

from sandyard.errors import DataLoss, FailedPrecondition
from sandyard_server.durable import sync_folder

_FORMAT = b"\x01"
_MIN_KEY, _MAX_KEY = 32, 4096


class Vault:
    def __init__(self, key: bytes) -> None:
        self._key = key
        self._header = _FORMAT + self.derive("key id")[:4]

    @classmethod
    def from_file(cls, path: Path, *, create: bool) -> "Vault":
        """Blocks. The file's whole content, less the white space around it, is the key."""
        try:
            if create and not path.exists():
                _create_key(path)
            with path.open("rb") as file:
                key = file.read(_MAX_KEY + 1)
        except OSError as error:
            raise FailedPrecondition(f"cannot use the secrets' key file {path}: {error.strerror}") from error
        if not _MIN_KEY <= len(key) <= _MAX_KEY or not key.strip():
            raise FailedPrecondition(
                f"the secrets' key file {path} must hold {_MIN_KEY} to {_MAX_KEY:,} bytes; "
                "`openssl rand -hex 32` makes one"
            )
        return cls(key.removeprefix(BOM_UTF8).strip())

    def derive(self, purpose: str) -> bytes:
        """32 bytes that only the key's holder can compute."""
        return hmac.digest(self._key, f"sandyard v1 {purpose}".encode(), "sha256")

    def seal(self, value: bytes, place: str) -> bytes:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        nonce = os.urandom(12)
        cipher = AESGCM(self.derive("seal"))
        return self._header + nonce + cipher.encrypt(nonce, value, self._header + place.encode())

    def unseal(self, sealed: bytes, place: str) -> bytes:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        header, nonce, body = sealed[:5], sealed[5:17], sealed[17:]
        if header[:1] != _FORMAT:
            raise DataLoss(f"{place} is in a format that this version of Sandyard does not know")
        if header != self._header:
            raise DataLoss(f"{place} was encrypted with another key; restore the key file, or put it again")
        try:
            return AESGCM(self.derive("seal")).decrypt(nonce, body, header + place.encode())
        except (InvalidTag, ValueError):
            raise DataLoss(f"{place} is damaged; put it again") from None


def _create_key(path: Path) -> None:
    draft = path.with_suffix(".new")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(f"sandyard-key-v1:{os.urandom(32).hex()}\n")
        file.flush()
        os.fsync(file.fileno())
    draft.rename(path)
    sync_folder(path.parent)
