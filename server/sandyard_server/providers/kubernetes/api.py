"""Calls to the API server, in plain JSON, with its failures turned into ours."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import aiohttp

from sandyard.errors import GuestError, ProviderError, ResourceExhausted
from sandyard_server.providers.kubernetes import credentials
from sandyard_server.providers.kubernetes.credentials import Credentials
from sandyard_server.providers.kubernetes.options import Options

Json = dict[str, Any]

_GROUPS = {"networkpolicies": "apis/networking.k8s.io/v1"}
_CALL = aiohttp.ClientTimeout(total=30, sock_connect=10)
#: The API server ends a watch after this long, so a longer silence means that the connection is dead.
_WATCH_SECONDS = 120
_WATCH = aiohttp.ClientTimeout(sock_connect=10, sock_read=_WATCH_SECONDS + 15)
#: How long a call waits for an API server that is restarting or shedding load.
_PATIENCE = 20.0
_PASSING = (429, 500, 502, 503, 504)
_FRAME = 256 << 10
_STDIN, _STDOUT = b"\0", b"\1"


class Refused(ProviderError):
    """The API server answered with an error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Unreachable(ProviderError):
    """The API server did not answer, or is not ready."""


@contextlib.contextmanager
def tolerating(*statuses: int) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        if error.status not in statuses:
            raise


class Api:
    """Paths are relative to the namespace, as in `pods/NAME`."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._credentials: Credentials | None = None
        self._loading = asyncio.Lock()
        self._answers = False
        # Every relay holds a connection, so the pool has no limit. Proxy variables are not obeyed.
        self._http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), read_bufsize=2 << 20)

    async def close(self) -> None:
        await self._http.close()

    async def credentials(self) -> Credentials:
        async with self._loading:
            self._credentials = self._credentials or await credentials.load(self._options)
            return self._credentials

    async def call(self, method: str, path: str, body: Json | None = None, **query: str | int) -> Json:
        """Repeats a call that may not have arrived, so a POST can end in a conflict with itself."""
        give_up, pause, signed_in_anew = time.monotonic() + _PATIENCE, 0.1, False
        while True:
            try:
                async with self._request(method, path, query, _CALL, body) as response:
                    return dict(await response.json())
            except Unreachable:
                # A cluster that has never answered is more likely a mistake than a restart.
                if not self._answers or time.monotonic() > give_up:
                    raise
            except Refused as error:
                if error.status != 401 or signed_in_anew:
                    raise
                signed_in_anew = True
            await asyncio.sleep(pause := min(pause * 2, 2))

    async def find(self, path: str) -> Json | None:
        with tolerating(404):
            return await self.call("GET", path)
        return None

    @contextlib.asynccontextmanager
    async def watch(self, path: str, **query: str | int) -> AsyncIterator[AsyncIterator[Json]]:
        query |= {"watch": 1, "allowWatchBookmarks": "true", "timeoutSeconds": _WATCH_SECONDS}
        async with self._request("GET", path, query, _WATCH) as response:
            yield (_event(line) async for line in response.content)

    async def exec(self, pod: str, container: str, argv: Sequence[str]) -> "Exec":
        url, how = await self._address(f"pods/{pod}/exec")
        query = [("container", container), ("stdin", "1"), ("stdout", "1"), *(("command", a) for a in argv)]
        protocols = ("v5.channel.k8s.io", "v4.channel.k8s.io")
        try:
            return Exec(await self._http.ws_connect(url, params=query, protocols=protocols, **how))
        except aiohttp.WSServerHandshakeError as error:
            if error.status == 401:
                self._credentials = None
            advice = "; allow `get` and `create` on pods/exec" if error.status == 403 else ""
            raise GuestError(
                f"Kubernetes refused an exec in pod {pod} (HTTP {error.status}){advice}"
            ) from None
        except aiohttp.ClientError as error:
            raise GuestError(f"cannot reach pod {pod} through the API server: {error}") from None

    async def _address(self, path: str) -> tuple[str, Json]:
        found = await self.credentials()
        group = _GROUPS.get(path.partition("/")[0], "api/v1")
        token = await found.authorization()
        how = {
            "headers": {"Authorization": token.strip()} if token else {},
            "ssl": found.tls,
            "server_hostname": found.server_name,
            "proxy": found.proxy,
        }
        return f"{found.url}/{group}/namespaces/{found.namespace}/{path}", how

    @contextlib.asynccontextmanager
    async def _request(
        self,
        method: str,
        path: str,
        query: dict[str, str | int],
        timeout: aiohttp.ClientTimeout,
        body: Json | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url, how = await self._address(path)
        try:
            async with self._http.request(
                method, url, params=query, json=body, timeout=timeout, **how
            ) as reply:
                if reply.status >= 300:
                    raise self._failure(reply.status, await reply.content.read(1 << 16))
                self._answers = True
                yield reply
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if not self._answers or isinstance(error, aiohttp.ClientSSLError):
                # The operator may be mending the kubeconfig.
                self._credentials = None
            where = url.rpartition("/namespaces/")[0].rpartition("/api")[0]
            cause = getattr(error, "message", None) or str(error) or "it took too long"
            raise Unreachable(f"cannot reach the Kubernetes API at {where}: {cause}") from None

    def _failure(self, status: int, content: bytes) -> Exception:
        try:
            said = str(json.loads(content)["message"])[:1500]
        except (ValueError, KeyError, TypeError):
            said = f"HTTP {status}"
        if status in _PASSING:
            return Unreachable(f"the Kubernetes API is failing: {said}")
        if status == 401:
            self._credentials = None
            return Refused(
                status, "Kubernetes does not accept the server's credentials; check the kubeconfig"
            )
        if status == 403 and "exceeded quota" in said:
            return ResourceExhausted(f"the namespace's ResourceQuota is used up: {said}")
        advice = "; docs/kubernetes.md lists the RBAC rules" if status == 403 and " cannot " in said else ""
        return Refused(status, f"Kubernetes refused: {said}{advice}")


def _event(line: bytes) -> Json:
    event: Json = json.loads(line)
    if event["type"] == "ERROR":
        raise Refused(event["object"].get("code", 500), event["object"].get("message", ""))
    return event


class Exec:
    """The stdin and stdout of a command in a pod. Each message starts with its channel's number."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._socket = socket

    async def read(self) -> bytes:
        while (message := await self._socket.receive()).type == aiohttp.WSMsgType.BINARY:
            data: bytes = message.data
            if len(data) > 1:
                if data[:1] != _STDOUT:
                    raise GuestError(f"it ended: {data[1:500].decode(errors='replace')}")
                return data[1:]
        return b""

    async def write(self, data: bytes) -> None:
        # One huge frame resets the connection.
        for start in range(0, len(data), _FRAME):
            await self._socket.send_bytes(_STDIN + data[start : start + _FRAME])

    async def close(self) -> None:
        """A kubelet that has gone never confirms it."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._socket.close(), 1)
