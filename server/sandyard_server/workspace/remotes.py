"""Hosts that the server contacts for a caller, and the secrets that may go to them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from sandyard.errors import FailedPrecondition, InvalidArgument, NotFound, PermissionDenied, SandyardError
from sandyard_server import checks, hostnames
from sandyard_server.network import Egress
from sandyard_server.secrets import Secrets


@dataclass(frozen=True, slots=True)
class Remote:
    host: str
    port: int = 443
    tls: bool = True

    @property
    def origin(self) -> str:
        port = None if self.port == (443 if self.tls else 80) else self.port
        return f"{'https' if self.tls else 'http'}://{hostnames.join_authority(self.host, port)}"


def parse_url(field: str, url: str) -> tuple[Remote, str]:
    """Also returns the URL in a form that every program reads in the same way."""
    checks.text(field, url, 2048)
    if not url.startswith(("https://", "http://")):
        raise InvalidArgument.at(field, "must start with https:// or http://")
    if re.search(r"[\x00-\x20\x7f\\?#]", url):
        raise InvalidArgument.at(field, "must hold no space, control character, backslash, query or fragment")
    try:
        parts = urlsplit(url)
    except ValueError:
        raise InvalidArgument.at(field, "is not a URL") from None
    if "@" in parts.netloc:
        raise InvalidArgument.at(field, "holds a user or password; name a secret instead")
    try:
        host, port = hostnames.split_authority(parts.netloc)
        tls = parts.scheme == "https"
        remote = Remote(hostnames.canonical_host(host.strip("[]")), port or (443 if tls else 80), tls)
    except ValueError as problem:
        raise InvalidArgument.at(field, f"its host {problem}") from None
    return remote, remote.origin + parts.path


async def failure(
    egress: Egress, field: str, remote: Remote, problem: str, denials: Sequence[str]
) -> SandyardError:
    """The error for a program that failed. `denials` come from its proxy, which knows the cause best."""
    if denials:
        try:
            await egress.dialer.resolve(remote.host)
        except PermissionDenied as error:
            return PermissionDenied(f"{field}: {error}", field=field)
        except SandyardError:
            pass
    return FailedPrecondition(f"{field}: {remote.origin}: {denials[-1] if denials else problem}", field=field)


async def secret_for(secrets: Secrets, tenant: str, field: str, name: str, remotes: Sequence[Remote]) -> str:
    """Reveals a secret that will be sent to `remotes`, if it is unbound or bound to all of them."""
    try:
        secret = await secrets.reveal(tenant, name)
    except NotFound as error:
        raise NotFound(f"{field}: {error}", field=field) from None
    if secret.bound:
        if not remotes:
            raise PermissionDenied(f"{field}: secret {name} is bound, and it is not known where it would go")
        for remote in remotes:
            if not (remote.tls and secret.is_bound_to(remote.host, remote.port)):
                raise PermissionDenied(f"{field}: secret {name} is not bound to {remote.origin}", field=field)
    try:
        value = secret.value.decode().strip()
    except UnicodeDecodeError:
        value = ""
    if not value or "\0" in value:
        raise FailedPrecondition(f"{field}: secret {name} is blank, or is not text", field=field)
    return value
