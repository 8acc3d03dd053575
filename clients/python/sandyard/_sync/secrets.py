# Generated from ../_async/secrets.py by `make generate`. Do not edit.
"""The tenant's secrets. Values go in and never come back."""

from __future__ import annotations

import builtins
from collections.abc import Iterable

from sandyard._fields import build, several
from sandyard._sources import as_bytes
from sandyard._sync.transport import Transport
from sandyard.v1 import secret_service_pb2 as service
from sandyard.v1 import secret_service_pb2_grpc as stubs


class Secrets:
    def __init__(self, rpc: Transport) -> None:
        self._rpc = rpc
        self._stub: stubs.SecretServiceStub = rpc.stub(stubs.SecretServiceStub)

    def put(self, name: str, value: str | bytes, *, hosts: Iterable[str] | None = None) -> service.Secret:
        """Stores or rotates a secret. One with `hosts` never enters a sandbox, and goes only to them."""
        request = build(service.PutSecretRequest, name=name, value=as_bytes(value), hosts=several(hosts))
        return (self._rpc.call(self._stub.PutSecret, request)).secret

    def list(self) -> builtins.list[service.Secret]:
        pages = self._rpc.pages(self._stub.ListSecrets, service.ListSecretsRequest(page_size=1000))
        return [secret for page in pages for secret in page.secrets]

    def delete(self, name: str, *, missing_ok: bool = False) -> None:
        request = build(service.DeleteSecretRequest, name=name, allow_missing=missing_ok)
        self._rpc.call(self._stub.DeleteSecret, request, repeatable=missing_ok)
