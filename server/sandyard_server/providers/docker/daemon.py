"""The only module that touches aiodocker. Every call is bounded, and every failure is one of our errors.

It sends requests through aiodocker's `_do_query`, because the public wrappers read archives whole and take
a broken stream for a finished one.
"""

import asyncio
import base64
import contextlib
import json
import os
import posixpath
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

from sandyard.errors import ProviderError, ResourceExhausted
from sandyard_server.providers.docker.options import Options, host_problem

if TYPE_CHECKING:
    from aiodocker import Docker
    from aiodocker.stream import Stream
    from aiohttp import ClientResponse

T = TypeVar("T")
Json = dict[str, Any]

#: Seconds. A loaded daemon queues creates and deletes for a long time.
CONTROL_TIMEOUT = 120.0
#: For calls that copy a whole file system before they answer.
COPY_TIMEOUT = 3600.0
_CANNOT_CONNECT = 900
_SYMLINK_MODE = 1 << 27


class Refusal(ProviderError):
    """The daemon answered with an error. `status` is 200 for one in the middle of a stream."""

    def __init__(self, status: int, said: str) -> None:
        self.status = status
        self.said = said.strip()[:1000]
        super().__init__(f"Docker said: {self.said}")


@contextlib.contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        if refusal.status not in statuses:
            raise


async def to_the_end(call: Coroutine[Any, Any, T]) -> T:
    """Delays cancellation. The daemon finishes the call anyway, and clean-up must come after that."""
    task = asyncio.create_task(call)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise


async def chunks_of(file: IO[bytes]) -> AsyncIterator[bytes]:
    await asyncio.to_thread(file.seek, 0)
    while chunk := await asyncio.to_thread(file.read, 1 << 20):
        yield chunk


class Daemon:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._docker: Docker | None = None
        self._opening = asyncio.Lock()
        self.host = options.find_host()

    async def close(self) -> None:
        if self._docker is not None:
            await self._docker.close()
            await self._docker.connector.close()
            self._docker = None

    async def call(
        self, method: str, path: str, body: Any = None, *, timeout: float = CONTROL_TIMEOUT, **params: Any
    ) -> Any:
        """Sends and returns JSON. A parameter that is not a string is sent as JSON too."""
        data = None if body is None else json.dumps(body)
        async with self.request(method, path, params, data=data, timeout=timeout) as response:
            reply = await response.read()
            return json.loads(reply) if reply else None

    async def find(self, path: str) -> Json | None:
        with ignoring(404):
            found: Json = await self.call("GET", path)
            return found
        return None

    async def remove_container(self, name: str) -> None:
        """Ends it and removes it with its nameless volumes."""
        try:
            await self.call("DELETE", f"containers/{name}", force=True, v=True)
        except Refusal as refusal:
            if refusal.status == 409 and "in progress" in refusal.said:
                with ignoring(404):
                    waited = await self.call("POST", f"containers/{name}/wait", condition="removed")
                    if problem := (waited.get("Error") or {}).get("Message"):
                        raise Refusal(500, problem) from None
            elif refusal.status != 404:
                raise

    async def remove_unused_images(self, repository: str) -> bool:
        """Returns whether any is left."""
        left = False
        for image in await self.call("GET", "images/json", filters={"reference": [repository]}):
            for tag in image["RepoTags"] or []:
                if tag.startswith(f"{repository}:"):
                    try:
                        with ignoring(404):
                            await self.call("DELETE", f"images/{tag}")
                    except Refusal as refusal:
                        if refusal.status != 409:
                            raise
                        left = True
        return left

    async def last_words(self, container: str) -> str:
        """The end of what a container's process 1 wrote."""
        params = {"stdout": True, "stderr": True, "tail": 5}
        async with self.request("GET", f"containers/{container}/logs", params) as response:
            return _text_of_frames(await response.read())

    async def run(self, container: str, argv: Sequence[str], user: str) -> tuple[int, str]:
        """Runs one of our own short commands. Returns its exit code and the end of its output."""
        body = {"Cmd": argv, "User": user, "AttachStdout": True, "AttachStderr": True}
        path = f"exec/{(await self.call('POST', f'containers/{container}/exec', body))['Id']}"
        async with self.request("POST", f"{path}/start", {}, data="{}") as response:
            output = _text_of_frames(await response.read())
        for _ in range(200):
            # The code can lag the end of the output.
            if (code := (await self.call("GET", f"{path}/json"))["ExitCode"]) is not None:
                return code, output
            await asyncio.sleep(0.05)
        raise ProviderError(f"Docker gave no exit code for {argv[0]}")

    async def resolve(self, container: str, path: str) -> str:
        """Follows the symlinks on a path in a container, as far as it exists."""
        resolved = "/"
        for part in filter(None, path.split("/")):
            resolved = posixpath.join(resolved, part)
            if (stat := await self.stat(container, resolved)) and stat["mode"] & _SYMLINK_MODE:
                resolved = stat["linkTarget"]
        return resolved

    async def stat(self, container: str, path: str) -> Json | None:
        with ignoring(404):
            async with self.request("HEAD", f"containers/{container}/archive", {"path": path}) as response:
                stat: Json = json.loads(base64.b64decode(response.headers["X-Docker-Container-Path-Stat"]))
                return stat
        return None

    async def messages(
        self,
        path: str,
        params: Mapping[str, Any],
        *,
        data: Any = None,
        headers: Mapping[str, str] | None = None,
        silence: float,
    ) -> AsyncGenerator[Json, None]:
        """Yields the progress of a pull, import or build. It fails after `silence` seconds without any."""
        headers = {"Content-Type": "application/x-tar", **(headers or {})}
        with self._translated(f"POST /{path}", silence):
            async with asyncio.timeout(silence if data is None else COPY_TIMEOUT):
                response = await self._send("POST", path, params, data, headers)
            with contextlib.closing(response):
                while line := await asyncio.wait_for(response.content.readline(), silence):
                    message = json.loads(line)
                    if problem := message.get("errorDetail", {}).get("message") or message.get("error"):
                        raise _refused(200, problem)
                    yield message

    @contextlib.asynccontextmanager
    async def request(
        self,
        method: str,
        path: str,
        params: Mapping[str, Any],
        *,
        data: Any = None,
        timeout: float | None = CONTROL_TIMEOUT,
    ) -> AsyncIterator["ClientResponse"]:
        """The timeout covers the block."""
        with self._translated(f"{method} /{path}", timeout):
            async with asyncio.timeout(timeout), await self._send(method, path, params, data, {}) as response:
                yield response

    async def exec(self, container: str, argv: Sequence[str]) -> "ExecStream":
        with self._translated("an exec", CONTROL_TIMEOUT):
            async with asyncio.timeout(CONTROL_TIMEOUT):
                target = (await self._client()).containers.container(container)
                made = await target.exec(argv, stdin=True, stderr=False, workdir="/")
                # Nothing runs until the stream is entered, and a reader and a writer would race to do so.
                return ExecStream(await made.start(detach=False).__aenter__())

    async def _send(
        self, method: str, path: str, params: Mapping[str, Any], data: Any, headers: Mapping[str, str]
    ) -> "ClientResponse":
        docker = await self._client()
        if method == "HEAD":
            # aiodocker would parse the empty body of an error.
            response = await docker.session.head(
                docker._canonicalize_url(path, versioned_api=False), params=params
            )
            if not response.ok:
                raise Refusal(response.status, f"{response.reason} for {params.get('path')}")
            return response
        return await docker._do_query(path, method, params=params, data=data, headers=headers)

    async def _client(self) -> "Docker":
        async with self._opening:
            if self._docker is None:
                self.host = self._options.find_host()
                tls = await asyncio.to_thread(_prepare, self.host, self._options.find_tls_dir())
                self._docker = _open(self.host, tls)
            return self._docker

    @contextlib.contextmanager
    def _translated(self, what: str, timeout: float | None) -> Iterator[None]:
        try:
            yield
        except TimeoutError as error:
            raise ProviderError(f"Docker at {self.host} did not answer {what} in {timeout} s") from error
        except json.JSONDecodeError as error:
            raise ProviderError(f"{self.host} answered {what} with something other than JSON") from error
        except Exception as error:
            if self._docker is None:
                raise
            from aiodocker import DockerError
            from aiohttp import ClientError

            if isinstance(error, DockerError) and error.status != _CANNOT_CONNECT:
                raise _refused(error.status, error.message) from error
            if isinstance(error, DockerError | ClientError | ConnectionError):
                raise _unreachable(self.host, error.__context__ or error) from error
            raise


class ExecStream:
    """The input and output of an exec, as the guest's client wants them."""

    def __init__(self, stream: "Stream") -> None:
        self._stream = stream

    async def read(self) -> bytes:
        with _as_connection_error():
            message = await self._stream.read_out()
        return b"" if message is None else message.data

    async def write(self, data: bytes) -> None:
        with _as_connection_error():
            await self._stream.write_in(data)

    async def close(self) -> None:
        with contextlib.suppress(OSError), _as_connection_error():
            await self._stream.close()


@contextlib.contextmanager
def _as_connection_error() -> Iterator[None]:
    from aiohttp import ClientError

    try:
        yield
    except (ClientError, AssertionError, RuntimeError) as error:
        # aiodocker asserts that the connection is still there.
        raise ConnectionResetError("the connection to the Docker daemon broke") from error


def _text_of_frames(frames: bytes) -> str:
    text, at = bytearray(), 0
    while at < len(frames):
        end = at + 8 + int.from_bytes(frames[at + 4 : at + 8])
        text += frames[at + 8 : end]
        at = end
    return text.decode(errors="replace").strip()[-1000:]


def _refused(status: int, said: str) -> Exception:
    if "no space left on device" in said.lower():
        return ResourceExhausted(f"the Docker daemon's disk is full: {said.strip()[:1000]}")
    return Refusal(status, said)


def _unreachable(host: str, cause: object) -> ProviderError:
    if isinstance(cause, OSError) and cause.errno and cause.errno > 0 and not isinstance(cause, ssl.SSLError):
        cause = os.strerror(cause.errno)
    return ProviderError(
        f"cannot reach the Docker daemon at {host} ({cause}); is it running, and may this user use it?"
    )


def _prepare(host: str, tls_dir: Path | None) -> ssl.SSLContext | None:
    """Does the slow part of opening. A host with no Docker never pays for the import."""
    if problem := host_problem(host):
        raise ProviderError(f"DOCKER_HOST {problem}")
    if host.startswith("unix://") and not os.path.exists(host.removeprefix("unix://")):
        raise _unreachable(host, "no such socket")
    import aiodocker  # noqa: F401

    if tls_dir is None or host.startswith("unix://"):
        return None
    try:
        tls = ssl.create_default_context(cafile=tls_dir / "ca.pem")
        tls.load_cert_chain(tls_dir / "cert.pem", tls_dir / "key.pem")
    except OSError as error:
        raise ProviderError(f"cannot load ca.pem, cert.pem and key.pem from {tls_dir}: {error}") from error
    return tls


def _open(host: str, tls: ssl.SSLContext | None) -> "Docker":
    import aiohttp
    from aiodocker import Docker

    # Each relay and stream holds a connection, so a limit would make a delete wait for them.
    if host.startswith("unix://"):
        return Docker("unix://localhost", aiohttp.UnixConnector(host.removeprefix("unix://"), limit=0))
    url = host.rstrip("/").replace("tcp", "https" if tls else "http", 1)
    connector = aiohttp.TCPConnector(ssl=tls or True, limit=0)
    return Docker(url, connector, timeout=aiohttp.ClientTimeout(sock_connect=10))
