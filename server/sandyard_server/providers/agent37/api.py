"""Agent37's HTTP API: bounded replies, its error codes, and retries only where they are safe."""

import asyncio
import json
import random
from collections.abc import AsyncIterable
from contextlib import aclosing
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, Field, StrictInt, ValidationError

from sandyard.errors import FailedPrecondition, ProviderError, ResourceExhausted, SandyardError
from sandyard_server.providers.agent37.options import Agent37Options

M = TypeVar("M", bound=BaseModel)

_ATTEMPTS = 3
_PAUSE_SECONDS = 0.25
_CALL_SECONDS = 120
_MAX_REPLY = 16 << 20
#: With these the vendor says that it did nothing.
_NOT_DONE = {
    *("no_capacity", "try_again", "rate_limited", "container_unreachable", "upstream_unreachable"),
    *("host_mesh_not_ready", "instance_saturated", "wake_timeout"),
}
_FULL = {
    "no_capacity",
    "insufficient_balance",
    "instance_limit_reached",
    "capacity_unavailable",
    "tier_limit",
}


class OutcomeUnknown(ProviderError):
    """The vendor may or may not have acted."""


class MalformedReply(OutcomeUnknown):
    pass


class Gone(ProviderError):
    """The vendor says that the instance does not exist."""


class Nothing(BaseModel):
    """Any JSON object."""


class Reason(BaseModel):
    message: str | None = None


class PublicPort(BaseModel):
    port: int


class Status(BaseModel):
    id: str = Field(pattern=r"^[a-z0-9]{1,63}$")
    status: str


class Instance(Status):
    status_reason: Reason | None = None
    metadata: dict[str, Any] | None = None
    public_ports: list[PublicPort] | None = None
    network: Any = None


class Listing(BaseModel):
    data: list[Instance]


class Deleted(BaseModel):
    deleted: bool


class Execution(BaseModel):
    exit_code: StrictInt | None = None
    stdout: str
    stderr: str
    truncated: bool = False


class Health(BaseModel):
    oom_suspected: bool | None = None


class Logs(BaseModel):
    logs: str
    health: Health | None = None


class Api:
    def __init__(self, options: Agent37Options) -> None:
        """Blocks while it reads the system's certificates."""
        self.options = options
        self._key = options.api_key.get_secret_value()
        # Each waiting command holds a connection, and must never make a delete queue.
        self._http = httpx.AsyncClient(
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=16),
            timeout=httpx.Timeout(_CALL_SECONDS, connect=10),
            trust_env=options.api_url.startswith("https"),
            headers={"user-agent": "sandyard", "accept-encoding": "identity"},
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def call(
        self,
        model: type[M],
        method: str,
        path: str,
        body: object = None,
        *,
        repeatable: bool = True,
        seconds: float = _CALL_SECONDS,
    ) -> M:
        """Calls the hosting API. Unless `repeatable`, it is sent again only if it surely did nothing."""
        request = self._http.build_request(
            method,
            f"{self.options.api_url}/v1/instances{path}",
            json=body,
            headers={"authorization": f"Bearer {self._key}"},
            timeout=httpx.Timeout(seconds, connect=10),
        )
        attempt = 1
        while True:
            try:
                return await self._call_once(model, request, seconds)
            except SandyardError as error:
                not_done = error.details.get("code") in (*_NOT_DONE, "unreachable")
                unknown = isinstance(error, OutcomeUnknown) and not isinstance(error, MalformedReply)
                if attempt == _ATTEMPTS or not (not_done or (repeatable and unknown)):
                    raise
            await asyncio.sleep(_PAUSE_SECONDS * 2 ** (attempt - 1) * random.uniform(0.5, 1))
            attempt += 1

    async def files(
        self,
        instance_id: str,
        method: str,
        route: str,
        path: str,
        content: AsyncIterable[bytes] | None = None,
    ) -> httpx.Response:
        """Calls an instance's file API. The response is open, for the caller to close."""
        url = f"{self.options.instance_url.replace('{id}', instance_id)}/v1/files{route}"
        headers = {"x-agent37-key": self._key}
        return await self._send(
            self._http.build_request(method, url, params={"path": path}, headers=headers, content=content)
        )

    def quote(self, text: str, limit: int = 300) -> str:
        """Makes the vendor's words fit for an error or a log."""
        return (text.replace(self._key, "***") if self._key else text)[:limit]

    async def _call_once(self, model: type[M], request: httpx.Request, seconds: float) -> M:
        try:
            async with asyncio.timeout(seconds):
                content = await _read(await self._send(request))
        except TimeoutError:
            raise OutcomeUnknown(f"Agent37 gave no answer in {seconds:g} seconds") from None
        try:
            return model.model_validate_json(content)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "the body"
            raise MalformedReply(
                self.quote(f"Agent37's reply is malformed: {place}: {first['msg']}")
            ) from None

    async def _send(self, request: httpx.Request) -> httpx.Response:
        # Causes are dropped, since they hold the request and so the key.
        try:
            response = await self._http.send(request, stream=True)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            problem = self.quote(str(error)) or "it timed out"
            raise ProviderError(f"Agent37 cannot be reached: {problem}", code="unreachable") from None
        except httpx.RequestError as error:
            raise OutcomeUnknown(f"the call to Agent37 broke off ({type(error).__name__})") from None
        if response.is_success:
            return response
        raise self._refusal(response.status_code, await _read(response))

    def _refusal(self, status: int, content: bytes) -> SandyardError:
        try:
            error = json.loads(content)["error"]
            code, words = (error, "") if isinstance(error, str) else (error["code"], error.get("message", ""))
        except (ValueError, KeyError, TypeError, RecursionError):
            code, words = f"http_{status}", ""
        code = self.quote(str(code), 64)
        message = f"Agent37 answered {code}" + (f": {self.quote(str(words))}" if words else "")
        if code == "not_found":
            return Gone(message, code=code)
        if code in _FULL:
            return ResourceExhausted(message, code=code)
        if code == "invalid_request":
            return FailedPrecondition(message, code=code)
        unknown = status >= 500 and code not in _NOT_DONE
        return (OutcomeUnknown if unknown else ProviderError)(message, code=code)


async def _read(response: httpx.Response) -> bytes:
    body = bytearray()
    try:
        async with aclosing(response):
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) > _MAX_REPLY:
                    raise MalformedReply(f"Agent37's reply is longer than {_MAX_REPLY:,} bytes")
    except httpx.RequestError as error:
        raise OutcomeUnknown(f"Agent37's reply broke off ({type(error).__name__})") from None
    return bytes(body)
