"""Registry credentials, from Docker's `config.json` and the helpers that it names."""

import asyncio
import base64
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from sandyard.errors import FailedPrecondition
from sandyard_server.images.documents import Document
from sandyard_server.images.reference import DOCKER_HUB, registry_name

_HUB_KEY = "https://index.docker.io/v1/"
_HELPER_SECONDS = 30


@dataclass(frozen=True, repr=False)
class Credentials:
    username: str = ""
    password: str = ""
    #: An OAuth refresh token, to trade for an access token.
    identity_token: str = ""
    #: An access token, to send as it is.
    registry_token: str = ""

    @property
    def basic(self) -> str:
        return base64.b64encode(f"{self.username}:{self.password}".encode()).decode()


class _Entry(Document):
    auth: str = ""
    username: str = ""
    password: str = ""
    identitytoken: str = ""
    registrytoken: str = ""


class _Config(Document):
    auths: dict[str, _Entry] = Field({})
    helpers: dict[str, str] = Field({}, alias="credHelpers")
    store: str = Field("", alias="credsStore")


class _HelperReply(Document):
    username: str = Field("", alias="Username")
    secret: str = Field(alias="Secret")


async def find_credentials(registry: str, path: Path | None) -> Credentials | None:
    """Reads the file anew each time, so a `docker login` takes effect at once."""
    file = path or Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")
    try:
        content = (await asyncio.to_thread(file.read_bytes)).removeprefix(b"\xef\xbb\xbf")
        config = _Config.model_validate_json(content.strip() or b"{}")
        helper = next((name for key, name in config.helpers.items() if _names(key, registry)), config.store)
        if helper and (found := await _ask_helper(helper, registry)):
            return found
        entries = (_read_entry(entry) for key, entry in config.auths.items() if _names(key, registry))
        return next(filter(None, entries), None)
    except OSError as error:
        if path is None and isinstance(error, FileNotFoundError | PermissionError):
            return None
        raise FailedPrecondition(f"the server cannot read its Docker config.json: {error.strerror}") from None
    except ValueError:
        # The parser's own message would quote the file.
        raise FailedPrecondition("the server's Docker config.json is malformed") from None


def _names(key: str, registry: str) -> bool:
    try:
        return registry_name(key.split("://")[-1].split("/")[0]) == registry
    except ValueError:
        return False


def _read_entry(entry: _Entry) -> Credentials | None:
    username, password = entry.username, entry.password
    if entry.auth:
        username, password = base64.b64decode(entry.auth).decode().split(":", 1)
    found = Credentials(username, password, entry.identitytoken, entry.registrytoken)
    return None if found == Credentials() else found


async def _ask_helper(name: str, registry: str) -> Credentials | None:
    program = f"docker-credential-{name}"
    if not re.fullmatch(r"[\w.-]+", name):
        raise ValueError
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            program, "get", stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.DEVNULL
        )
    except OSError as error:
        raise FailedPrecondition(f"the server cannot run {program}: {error.strerror}") from None
    try:
        async with asyncio.timeout(_HELPER_SECONDS):
            output, _ = await process.communicate((_HUB_KEY if registry == DOCKER_HUB else registry).encode())
        if process.returncode and b"credentials not found" in output:
            return None
        reply = _HelperReply.model_validate_json(output)
    except (TimeoutError, ValueError):
        raise FailedPrecondition(f"{program} gave no credentials on the server") from None
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
    if reply.username == "<token>":
        return Credentials(identity_token=reply.secret)
    return Credentials(reply.username, reply.secret)
