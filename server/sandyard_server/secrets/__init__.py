"""Secrets: kept encrypted, handed to sandboxes, and masked in what comes back."""

from sandyard_server.secrets.catalog import Secrets, SecretValue
from sandyard_server.secrets.delivery import RUNTIME_FOLDER, Credential, SecretDelivery
from sandyard_server.secrets.vault import Vault

__all__ = ["RUNTIME_FOLDER", "Credential", "SecretDelivery", "SecretValue", "Secrets", "Vault"]
