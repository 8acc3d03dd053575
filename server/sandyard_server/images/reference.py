"""Image references, by the grammar that Docker uses."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from sandyard.errors import InvalidArgument
from sandyard_server import checks

DOCKER_HUB = "docker.io"
DIGEST = re.compile(r"sha256:[0-9a-f]{64}")

_HUB_ALIASES = {"index.docker.io", "registry-1.docker.io"}
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_REGISTRY = re.compile(rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9a-f:.]+\])(?::([1-9][0-9]{{0,4}}))?")
_COMPONENT = re.compile(r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*")
_TAG = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")


@dataclass(frozen=True, slots=True)
class Reference:
    registry: str
    repository: str
    #: A digest if there is one, which then decides alone; otherwise a tag.
    version: str

    @property
    def pinned(self) -> bool:
        return ":" in self.version

    def __str__(self) -> str:
        return f"{self.registry}/{self.repository}{'@' if self.pinned else ':'}{self.version}"


def registry_name(text: str) -> str:
    """The one spelling of `host[:port]`. Raises ValueError."""
    name = text.lower()
    match = _REGISTRY.fullmatch(name)
    if not match or len(name) > 260 or int(match[1] or 0) > 65535:
        raise ValueError("a registry must be `host` or `host:port`, with no scheme or path")
    return DOCKER_HUB if name in _HUB_ALIASES else name


@lru_cache(maxsize=1024)
def parse(text: str, default_registry: str = DOCKER_HUB, field: str = "image") -> Reference:
    if not text:
        raise InvalidArgument.at(field, "is required")
    checks.text(field, text, 1024)
    try:
        return _parse(text, default_registry)
    except ValueError as error:
        raise InvalidArgument.at(field, f"is not an image reference: {error}") from None


def _parse(text: str, registry: str) -> Reference:
    if "://" in text:
        raise ValueError("leave out the scheme")
    name, at, digest = text.partition("@")
    if at and not DIGEST.fullmatch(digest):
        raise ValueError("a digest must be `sha256:` and 64 lower-case hex digits")
    first, slash, rest = name.partition("/")
    if slash and ("." in first or ":" in first or first == "localhost"):
        registry, name = registry_name(first), rest
    repository, colon, tag = name.partition(":")
    if colon and not _TAG.fullmatch(tag):
        raise ValueError(
            "a tag holds 1 to 128 letters, digits, '_', '.' and '-', and starts with neither of the last two"
        )
    if len(repository) > 255 or not all(_COMPONENT.fullmatch(part) for part in repository.split("/")):
        raise ValueError(
            "a name holds up to 255 lower-case letters and digits, with '.', '_', '-' or '/' between"
        )
    if registry == DOCKER_HUB and "/" not in repository:
        repository = f"library/{repository}"
    return Reference(registry, repository, digest or tag or "latest")


def shorten(name: str, default_registry: str) -> str:
    """The shortest text that means the same as a full name."""
    without_registry = name.removeprefix(f"{default_registry}/")
    for candidate in (without_registry.removeprefix("library/"), without_registry):
        with suppress(ValueError):
            if str(_parse(candidate, default_registry)) == name:
                return candidate
    return name
