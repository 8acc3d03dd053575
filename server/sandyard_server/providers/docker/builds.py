"""Builds an image from a folder with a Dockerfile."""

import asyncio
import contextlib
import re
import secrets
import tarfile
import tempfile
from collections.abc import AsyncGenerator, AsyncIterable
from pathlib import Path
from typing import IO

from sandyard.errors import ImageError, InvalidArgument, ResourceExhausted, Unsupported
from sandyard_server.checks import MIB
from sandyard_server.images import reference
from sandyard_server.providers.docker.daemon import COPY_TIMEOUT, Daemon, Json, Refusal, chunks_of, ignoring
from sandyard_server.providers.docker.images import Images, Report, as_header
from sandyard_server.providers.docker.names import Names
from sandyard_server.providers.docker.options import Options

MAX_CONTEXT = 4096 * MIB
_STEP_IMAGE = re.compile(r" ---> ([0-9a-f]{12})\n")
_BASE = re.compile(r"^\s*FROM\s+(?:--\S+\s+)*(\S+)", re.IGNORECASE | re.MULTILINE)


class Builds:
    def __init__(self, daemon: Daemon, owner: Names, images: Images, options: Options, scratch: Path) -> None:
        self._daemon = daemon
        self._names = owner
        self._images = images
        self._options = options
        self._scratch = scratch

    async def build(self, context_tar: AsyncIterable[bytes], report: Report, info: Json) -> str:
        setting = f"providers.{self._names.provider}.builds"
        if self._options.runtime not in ("", info["DefaultRuntime"]):
            raise Unsupported(
                f"Docker would run the build outside {self._options.runtime}; make that its default"
            )
        image = f"{self._names.repository('build')}:{secrets.token_hex(12)}"
        offline = self._options.builds == "offline"
        params = {"t": image, "forcerm": True, "labels": self._names.labels()}
        params["networkmode"] = "none" if offline else "default"
        with tempfile.TemporaryFile(dir=self._scratch) as file:
            await _receive(context_tar, file)
            logins = [await self._images.login(each) for each in await asyncio.to_thread(_registries, file)]
            headers = {
                "X-Registry-Config": as_header({each["serveraddress"]: each for each in logins if each})
            }
            messages = self._daemon.messages(
                "build", params, data=chunks_of(file), headers=headers, silence=COPY_TIMEOUT
            )
            try:
                await self._follow(messages, report)
            except TimeoutError:
                raise ImageError(f"the build took more than {COPY_TIMEOUT:g} seconds") from None
            except Refusal as refusal:
                ran = offline and "non-zero code" in refusal.said
                hint = f' (RUN steps have no network unless {setting} is "online")' if ran else ""
                raise ImageError(f"the build failed: {refusal.said}{hint}") from refusal
        if await self._daemon.find(f"images/{image}/json") is None:
            raise ImageError("the build was cut short")
        return image

    async def _follow(self, messages: AsyncGenerator[Json, None], report: Report) -> None:
        last_step = None
        try:
            async with asyncio.timeout(COPY_TIMEOUT), contextlib.aclosing(messages):
                async for message in messages:
                    text = message.get("stream", "")
                    last_step = _STEP_IMAGE.fullmatch(text) or last_step
                    for line in filter(str.strip, text.splitlines()):
                        report(line)
        except (Refusal, TimeoutError):
            if last_step:
                await self._discard(last_step[1])
            raise

    async def _discard(self, image_id: str) -> None:
        """Removes the nameless images of a failed build's finished steps."""
        image = await self._daemon.find(f"images/{image_id}/json")
        if image and not image["RepoTags"] and not image["RepoDigests"]:
            with ignoring(404, 409):
                await self._daemon.call("DELETE", f"images/{image_id}")


async def _receive(content: AsyncIterable[bytes], file: IO[bytes]) -> None:
    size = 0
    async for chunk in content:
        if (size := size + len(chunk)) > MAX_CONTEXT:
            raise InvalidArgument(f"the folder to build holds more than {MAX_CONTEXT // MIB:,} MiB")
        try:
            await asyncio.to_thread(file.write, chunk)
        except OSError as error:
            raise ResourceExhausted(
                f"the server cannot store the folder to build: {error.strerror}"
            ) from error


def _registries(file: IO[bytes]) -> set[str]:
    """Those that the Dockerfile's FROM lines name. The daemon gets no other's credentials."""
    file.seek(0)
    try:
        with tarfile.open(fileobj=file) as archive:
            member = next((each for each in archive if each.name in ("Dockerfile", "./Dockerfile")), None)
            content = member and archive.extractfile(member)
            if not content:
                raise InvalidArgument("the folder to build has no Dockerfile")
            text = content.read(MIB).decode("utf-8-sig", errors="replace")
    except (tarfile.TarError, KeyError, EOFError) as error:
        raise InvalidArgument(f"the folder to build is not a whole tar archive: {error}") from error
    registries = set()
    for base in _BASE.findall(text):
        with contextlib.suppress(InvalidArgument):
            registries.add(reference.parse(base).registry)
    return registries
