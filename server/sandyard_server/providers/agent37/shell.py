"""Scripts and bytes in and out of one instance.

The vendor's exec takes only shell text and returns only text, so every value is quoted on the way in and
base64 on the way out.
"""

import base64
import re
import secrets
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import aclosing, suppress

import httpx

from sandyard.errors import Aborted, FailedPrecondition, GuestError, ResourceExhausted, SandyardError
from sandyard_server.providers.agent37.api import Api, Execution, Gone, MalformedReply

#: Outside the workspace, on the instance's disk. The 1 is the version of what it holds.
STATE = "/var/tmp/.sandyard-1"
#: The file API runs as the template's user, so files pass through here on their way to root.
TRANSFERS = f"{STATE}/transfers"
#: As base64, this stays under the vendor's cap of 512 KB a stream.
READ_PIECE = 360 << 10

# The script is one argument of `sh -c`, and the kernel allows 128 KiB.
_MAX_SCRIPT = 100_000
_WRITE_PIECE = 63 << 10
_RAW_BYTE = re.compile("[\udc80-\udcff]")


class NoExitCode(GuestError):
    pass


def quote(value: str | bytes) -> str:
    """One shell word with exactly these bytes."""
    text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
    word = "'" + text.replace("'", r"'\''") + "'"
    return _RAW_BYTE.sub(lambda raw: f"'\"$(printf '\\{ord(raw[0]) & 0xFF:o}')\"'", word)


def decode(text: str) -> bytes:
    try:
        return base64.b64decode(text.strip(), validate=True)
    except ValueError:
        raise MalformedReply("the instance sent something that is not base64") from None


def print_bytes(data: bytes) -> str:
    return f"printf %s '{base64.b64encode(data).decode()}' | base64 -d"


def read_range(word: str, offset: int, size: int) -> str:
    return f"tail -c +{offset + 1} {word} | head -c {size} | base64 -w0"


def transfer_path() -> str:
    return f"{TRANSFERS}/{secrets.token_hex(12)}"


async def once(data: bytes) -> AsyncIterator[bytes]:
    yield data


class Shell:
    def __init__(self, api: Api, instance_id: str) -> None:
        self.api = api
        self._id = instance_id
        self._has_file_api = False

    async def run(self, script: str, *, repeatable: bool = False) -> Execution:
        """Runs as root. The result has an exit code and its whole output."""
        if len(encoded := script.encode()) > _MAX_SCRIPT:
            path = await self.upload(once(encoded))
            script = f'script=$(cat {path} && rm {path}) && eval "$script"'
            repeatable = False
        try:
            body = {"command": script, "user": "root"}
            reply = await self.api.call(Execution, "POST", f"/{self._id}/exec", body, repeatable=repeatable)
        except (Gone, FailedPrecondition) as error:
            # This is what an instance that has ended answers, and it makes the server look.
            raise GuestError(error.message) from None
        if reply.exit_code is None:
            raise NoExitCode("Agent37's reply has no exit code")
        if reply.truncated:
            raise MalformedReply("Agent37 cut a reply that is within its documented limit")
        return reply

    async def output(self, script: str, *, repeatable: bool = False) -> str:
        """The same for a script of ours that has no reason to fail."""
        reply = await self.run(script, repeatable=repeatable)
        if reply.exit_code:
            raise self.failure(reply)
        return reply.stdout

    def failure(self, reply: Execution) -> SandyardError:
        complaint = self.api.quote(reply.stderr.strip()) or f"exit code {reply.exit_code}"
        kind = ResourceExhausted if "No space left" in reply.stderr else FailedPrecondition
        return kind(f"the instance cannot do it: {complaint}")

    async def upload(self, content: AsyncIterable[bytes]) -> str:
        """Returns the path of a new file, which the caller moves or removes."""
        path, size = transfer_path(), 0

        async def counted() -> AsyncIterator[bytes]:
            nonlocal size
            async for piece in content:
                size += len(piece)
                yield piece

        try:
            if await self._file_api_answers():
                await (await self.api.files(self._id, "PUT", "/content", path, counted())).aclose()
            else:
                await self._upload_by_exec(path, counted())
            if await self.output(f"stat -c %s {path}", repeatable=True) != f"{size}\n":
                raise Aborted("Agent37 stored only part of the file")
        except BaseException:
            await self.discard(path)
            raise
        return path

    async def download(self, path: bytes, offset: int, size: int) -> AsyncGenerator[bytes, None]:
        """Yields exactly `size` bytes, or raises."""
        response = None
        # The file API has no ranges, and cannot read what only root can.
        if size > READ_PIECE and (offset < size or size > self.api.options.max_exec_transfer_bytes):
            with suppress(SandyardError, UnicodeDecodeError):
                response = await self.api.files(self._id, "GET", "/content", path.decode())
        pieces = _slice(response, offset, size) if response else self._download_by_exec(path, offset, size)
        async with aclosing(pieces):
            async for piece in pieces:
                size -= len(piece)
                yield piece
        if size:
            raise Aborted("the file changed while it was being read")

    async def discard(self, path: str) -> None:
        with suppress(SandyardError):
            await self.run(f"rm -f {path}")

    async def _file_api_answers(self) -> bool:
        if not self._has_file_api:
            with suppress(SandyardError):
                await (await self.api.files(self._id, "GET", "", TRANSFERS)).aclose()
                self._has_file_api = True
        return self._has_file_api

    async def _upload_by_exec(self, path: str, content: AsyncIterable[bytes]) -> None:
        data = bytearray()
        async for piece in content:
            data += piece
            self._check_exec_transfer(len(data))
        for index, offset in enumerate(range(0, len(data) or 1, _WRITE_PIECE)):
            write = f"dd of={path} bs={_WRITE_PIECE} seek={index} conv=notrunc status=none"
            await self.output(
                f"{print_bytes(bytes(data[offset : offset + _WRITE_PIECE]))} | {write}", repeatable=True
            )

    async def _download_by_exec(self, path: bytes, offset: int, size: int) -> AsyncGenerator[bytes, None]:
        self._check_exec_transfer(size)
        for start in range(offset, offset + size, READ_PIECE):
            wanted = min(READ_PIECE, offset + size - start)
            piece = decode(await self.output(read_range(quote(path), start, wanted), repeatable=True))
            if len(piece) != wanted:
                return
            yield piece

    def _check_exec_transfer(self, size: int) -> None:
        if size > (limit := self.api.options.max_exec_transfer_bytes):
            raise ResourceExhausted(
                f"the instance's file API cannot move this file, and exec carries at most {limit:,} bytes"
            )


async def _slice(response: httpx.Response, offset: int, size: int) -> AsyncGenerator[bytes, None]:
    try:
        async with aclosing(response):
            async for chunk in response.aiter_raw():
                piece, offset = chunk[offset : offset + size], max(offset - len(chunk), 0)
                if piece:
                    yield piece
                if not (size := size - len(piece)):
                    return
    except httpx.RequestError as error:
        raise GuestError(f"the download from Agent37 broke off ({type(error).__name__})") from None
