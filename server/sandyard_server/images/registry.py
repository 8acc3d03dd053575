"""The pulling half of the OCI distribution API."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from urllib.parse import urlencode

import httpx

from sandyard.errors import ImageError, PermissionDenied, Unavailable
from sandyard_server.images import documents
from sandyard_server.images.credentials import Credentials, find_credentials
from sandyard_server.images.documents import Blueprint, Descriptor, Document
from sandyard_server.images.fetcher import Fetcher, read_body
from sandyard_server.images.layers import LayerSource
from sandyard_server.images.reference import DOCKER_HUB, Reference
from sandyard_server.images.settings import ImageSettings, RegistrySettings

_HUB_HOST = "registry-1.docker.io"
_ATTEMPTS = 3
_PAUSE_SECONDS = 0.25
_PARAMETER = re.compile(r'(\w+)=(?:"([^"]*)"|([^\s,]+))')
_TOKEN = re.compile(r"[\x21-\x7e]+")


class _Grant(Document):
    token: str = ""
    access_token: str = ""


class _Fault(Document):
    message: str = ""


class _Faults(Document):
    errors: list[_Fault]


class Repository:
    """One pull's conversation with a registry."""

    def __init__(self, reference: Reference, settings: ImageSettings) -> None:
        listed = settings.registries.get(reference.registry)
        if listed is None and not settings.allow_unlisted:
            raise PermissionDenied(f"the operator has not listed the registry {reference.registry}")
        self._registry = reference.registry
        if listed and listed.mirror:
            self._registry = listed.mirror
            listed = settings.registries.get(listed.mirror, RegistrySettings())
        host = _HUB_HOST if self._registry == DOCKER_HUB else self._registry
        self._base = (
            f"{'http' if listed and listed.plain_http else 'https'}://{host}/v2/{reference.repository}"
        )
        self._reference = reference
        self._settings = settings
        self._fetcher = Fetcher(listed)
        self._credentials: Credentials | None = None
        self._authorization = ""
        self._signing_in = asyncio.Lock()

    async def aclose(self) -> None:
        await self._fetcher.aclose()

    async def resolve(self) -> Blueprint:
        reference = self._reference
        top = await self._manifest(reference.version)
        if reference.pinned:
            documents.verified(top, reference.version, "manifest")
        described, blobs = await documents.choose_manifest(top, self._manifest)
        content = await read_body(await self._get(f"blobs/{described.digest}", {}), documents.MAX_DOCUMENT)
        documents.verified(content, described.digest, "configuration")
        config, diff_ids = documents.read_configuration(content, len(blobs))
        layers = [
            LayerSource(diff_id, blob.digest, blob.size, partial(self._blob, blob), self._registry)
            for blob, diff_id in zip(blobs, diff_ids, strict=True)
        ]
        pinned = replace(reference, version=documents.digest_of(top))
        return Blueprint(config, layers, [str(reference), str(pinned)])

    async def _manifest(self, version: str) -> bytes:
        response = await self._get(f"manifests/{version}", {"accept": ", ".join(documents.MANIFEST_TYPES)})
        return await read_body(response, documents.MAX_DOCUMENT)

    async def _blob(self, blob: Descriptor) -> AsyncGenerator[bytes, None]:
        """Resumes a broken download for as long as each attempt gets further."""
        offset = stalls = 0
        while offset < blob.size:
            began = offset
            response = await self._get(
                f"blobs/{blob.digest}", {"range": f"bytes={offset}-"} if offset else {}
            )
            # A registry may ignore the range.
            position = offset if response.status_code == 206 else 0
            with suppress(httpx.TransportError):
                async with aclosing(response):
                    async for chunk in response.aiter_raw():
                        position += len(chunk)
                        if position > blob.size:
                            raise ImageError("it is corrupt: it is longer than its manifest says")
                        if position > offset:
                            fresh, offset = chunk[offset - position :], position
                            yield fresh
            stalls = 0 if offset > began else stalls + 1
            if stalls == _ATTEMPTS:
                raise _cut_short(offset, blob.size)

    async def _get(self, path: str, headers: dict[str, str]) -> httpx.Response:
        """Returns a 2xx response, to be read or closed."""
        signed_in = False
        failures = 0
        while True:
            sent = self._authorization
            response, redirected = await self._fetcher.send(f"{self._base}/{path}", headers, sent)
            if response.is_success:
                return response
            complaint = await self._complaint(response)
            status = response.status_code
            # Only the registry itself may say where credentials go.
            if status == 401 and not signed_in and not redirected:
                signed_in = True
                async with self._signing_in:
                    if self._authorization == sent:
                        await self._sign_in(response.headers.get_list("www-authenticate"))
                continue
            failures += 1
            if status in (500, 502, 503, 504) and failures < _ATTEMPTS:
                await asyncio.sleep(_PAUSE_SECONDS * failures)
            elif status == 416:
                raise ImageError("it is cut short: the registry holds less than its manifest says")
            elif status == 404:
                what = "no such image or tag" if path.startswith("manifests/") else "lost a part of it"
                raise ImageError(f"{self._registry} has {what} ({complaint})")
            else:
                raise self._refusal(status, complaint)

    async def _sign_in(self, challenges: list[str]) -> None:
        credentials = self._credentials = await find_credentials(self._registry, self._settings.docker_config)
        bearer = next((text for text in challenges if text.lower().startswith("bearer")), None)
        if bearer is None:
            self._authorization = f"Basic {credentials.basic}" if credentials else ""
            return
        token = credentials.registry_token if credentials else ""
        parameters = {key.lower(): quoted or bare for key, quoted, bare in _PARAMETER.findall(bearer)}
        token = token or await self._fetch_token(parameters, credentials)
        if not _TOKEN.fullmatch(token):
            raise ImageError(f"the token for {self._registry} is empty or malformed")
        self._authorization = f"Bearer {token}"

    async def _fetch_token(self, challenge: dict[str, str], credentials: Credentials | None) -> str:
        realm = challenge.get("realm", "")
        query = {"scope": f"repository:{self._reference.repository}:pull"}
        if "service" in challenge:
            query["service"] = challenge["service"]
        if credentials and credentials.identity_token:
            grant = {"grant_type": "refresh_token", "refresh_token": credentials.identity_token}
            form = urlencode(query | grant | {"client_id": "sandyard"}).encode()
            headers = {"content-type": "application/x-www-form-urlencoded"}
            response, _ = await self._fetcher.send(realm, headers, "", form)
        else:
            url = f"{realm}{'&' if '?' in realm else '?'}{urlencode(query)}"
            response, _ = await self._fetcher.send(
                url, {}, f"Basic {credentials.basic}" if credentials else ""
            )
        if not response.is_success:
            raise self._refusal(response.status_code, await self._complaint(response))
        granted = documents.decode(_Grant, await read_body(response, 1 << 20), "registry's token")
        return granted.token or granted.access_token

    def _refusal(self, status: int, complaint: str) -> ImageError | Unavailable:
        if status in (401, 403) and self._credentials:
            return ImageError(
                f"{self._registry} refused the server's credentials: the user name or password is wrong, "
                f"or the image is missing or forbidden ({complaint})"
            )
        if status in (401, 403):
            return ImageError(
                f"it is missing, or {self._registry} wants credentials and the server has none ({complaint})"
            )
        kind = Unavailable if status == 429 or status >= 500 else ImageError
        return kind(f"{self._registry} answered {complaint}")

    async def _complaint(self, response: httpx.Response) -> str:
        """The status and the registry's own words, without any secret that it may have echoed."""
        try:
            words = _Faults.model_validate_json(await read_body(response, 64 << 10)).errors[0].message
        except (ValueError, IndexError, ImageError, Unavailable):
            words = ""
        known = self._credentials or Credentials()
        for secret in (
            self._authorization.partition(" ")[2],
            known.basic,
            known.password,
            known.identity_token,
        ):
            words = words.replace(secret, "***") if secret else words
        words = "".join(filter(str.isprintable, words[:200]))
        return f"HTTP {response.status_code}{': ' if words else ''}{words}"


def _cut_short(offset: int, size: int) -> ImageError:
    return ImageError(f"it is cut short: the registry keeps stopping at byte {offset:,} of {size:,}")
