"""MCP tools over one sandbox. None takes a user, a host, a mount or a secret, so none widens its policy."""

import base64
import codecs
import functools
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Annotated, Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ImageContent, ToolAnnotations
from pydantic import Field

from sandyard._async.sandbox import AsyncSandbox
from sandyard._fields import enum_word
from sandyard.errors import InvalidArgument, ResourceExhausted, SandyardError
from sandyard.integrations._output import Excerpt
from sandyard.v1.file_service_pb2 import PatchAction
from sandyard.v1.network_pb2 import NETWORK_MODE_OPEN

__all__ = ["make_server"]

# The formats and the size that models take: this is 5 MiB in base64.
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_MAX_IMAGE_BYTES = 3840 << 10
_MAX_SNAPSHOTS = 64
_DEFAULT_TIMEOUT = 120

PathInside = Annotated[str, Field(description="Absolute, or relative to the working folder.")]


def make_server(box: AsyncSandbox, *, max_output: int = 20_000, max_timeout: float = 600) -> MCPServer[None]:
    """`max_output` is in characters, and `max_timeout` in seconds."""
    server: MCPServer[None] = MCPServer(
        "sandyard", instructions=_describe(box), version=version("sandyard"), log_level="WARNING"
    )
    tools = _Tools(box, max_output, max_timeout)
    online = box.info.enforced.network == NETWORK_MODE_OPEN or bool(box.info.spec.network.allow)
    reads = ToolAnnotations(read_only_hint=True, open_world_hint=False)
    changes = ToolAnnotations(read_only_hint=False, open_world_hint=False)
    hints: dict[Callable[..., Awaitable[Any]], ToolAnnotations] = {
        tools.run_command: ToolAnnotations(read_only_hint=False, open_world_hint=online),
        tools.read_file: reads,
        tools.write_file: changes,
        tools.apply_patch: changes,
        tools.view_image: reads,
        tools.snapshot: ToolAnnotations(read_only_hint=False, destructive_hint=False, open_world_hint=False),
    }
    for tool, annotations in hints.items():
        server.add_tool(_telling_errors(tool, max_output), annotations=annotations, structured_output=False)
    return server


class _Tools:
    """The docstrings are what the model reads."""

    def __init__(self, box: AsyncSandbox, max_output: int, max_timeout: float) -> None:
        self._box = box
        self._max_output = max_output
        self._max_timeout = max_timeout
        self._snapshots = 0

    async def run_command(
        self,
        command: Annotated[str, Field(description="A script for `sh -c`.")],
        timeout: Annotated[float | None, Field(gt=0, description="In seconds.")] = None,
        cwd: str = "",
        stdin: str = "",
    ) -> str:
        """Run a shell command in the sandbox, and get its output and exit code.

        Each call has a new shell. Files, and programs that were started with `&`, stay.
        Long output loses its middle: send it to a file to read all of it.
        """
        if timeout and timeout > self._max_timeout:
            raise InvalidArgument.at("timeout", f"is at most {self._max_timeout:g} seconds here")
        timeout = timeout or min(_DEFAULT_TIMEOUT, self._max_timeout)
        output = Excerpt(self._max_output)
        async with await self._box.spawn(command, timeout=timeout, cwd=cwd, stdin=stdin) as process:
            async for chunk in process:
                output.add(chunk)
            result = await process.wait()
        ending = f"timed out after {timeout:g} seconds" if result.timed_out else result.message
        text = _with_note(output.take(last=True), ending)
        if result.timed_out or result.outcome in ("lost", "failed_to_start"):
            raise ToolError(text)
        return text

    async def read_file(
        self, path: PathInside, offset: Annotated[int, Field(ge=0, description="In bytes.")] = 0
    ) -> str:
        """Read a text file. A long one comes in parts, each of which ends with the next offset."""
        content = await self._box.read_file(path, offset=offset, length=self._max_output + 1)
        if b"\0" in content:
            raise InvalidArgument.at("path", f"{path} is not text; use view_image, or a command such as od")
        if len(content) <= self._max_output:
            return content.decode(errors="replace")
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        text = decoder.decode(content[:-1])
        reached = offset + self._max_output - len(decoder.getstate()[0])
        return f"{text}\n[output cut: the file goes on; read it with offset={reached}]"

    async def write_file(self, path: PathInside, content: str) -> str:
        """Make or replace a text file, and any folders above it."""
        return f"Wrote {(await self._box.write_file(path, content)).size} bytes to {path}"

    async def apply_patch(self, patch: str) -> str:
        """Change files with a patch. If any part fails, nothing changes. The format:

        *** Begin Patch
        *** Update File: app.py
        @@ def main():
         a line of context
        -the old line
        +the new line
        *** Add File: new.txt
        +its first line
        *** Delete File: old.txt
        *** End Patch
        """
        lines = []
        for file in (await self._box.apply_patch(patch)).files:
            moved = f" -> {file.moved_to}" if file.moved_to else ""
            lines.append(
                "; ".join([f"{enum_word(PatchAction, file.action)} {file.path}{moved}", *file.notes])
            )
        return _cut("\n".join(lines), self._max_output)

    async def view_image(self, path: PathInside) -> ImageContent:
        """Look at a PNG, JPEG, GIF or WebP image."""
        if (kind := await self._box.media_type(path)) not in _IMAGE_TYPES:
            raise InvalidArgument.at("path", f"{path} is {kind}; convert it to PNG, JPEG, GIF or WebP")
        content = await self._box.read_file(path, length=_MAX_IMAGE_BYTES + 1)
        if len(content) > _MAX_IMAGE_BYTES:
            raise InvalidArgument.at("path", f"{path} is over {_MAX_IMAGE_BYTES} bytes; make a smaller copy")
        return ImageContent(type="image", data=base64.b64encode(content).decode(), mime_type=kind)

    async def snapshot(self) -> str:
        """Save the sandbox's files, so that the user can start another sandbox from them later."""
        if self._snapshots >= _MAX_SNAPSHOTS:
            raise ResourceExhausted(f"a session takes at most {_MAX_SNAPSHOTS} snapshots")
        self._snapshots += 1
        saved = await self._box.snapshot()
        text = f"Saved as {saved.id}. `sandyard mcp --snapshot {saved.id}` starts from it."
        return _with_note(text, f"{saved.skipped_count} files could not be saved") if saved.skipped else text


def _telling_errors(tool: Callable[..., Awaitable[Any]], max_output: int) -> Callable[..., Awaitable[Any]]:
    """The MCP package hides the text of every error but its own."""

    @functools.wraps(tool)
    async def call(**arguments: Any) -> Any:
        try:
            return await tool(**arguments)
        except SandyardError as error:
            raise ToolError(_cut(error.message, max_output)) from error

    return call


def _describe(box: AsyncSandbox) -> str:
    spec = box.info.spec
    if box.info.enforced.network == NETWORK_MODE_OPEN:
        network = "It can reach the internet."
    else:
        network = (
            f"It can reach only {', '.join(spec.network.allow)}."
            if spec.network.allow
            else "It has no network."
        )
    folder = spec.cwd or box.info.image_config.cwd or "/workspace"
    return f"These tools work in an isolated Linux sandbox, whose working folder is {folder}. {network}"


def _cut(text: str, size: int) -> str:
    if len(text) <= size:
        return text
    return _with_note(text[:size], f"output cut: {len(text) - size} characters are left out")


def _with_note(text: str, note: str) -> str:
    return f"{text}[{note}]" if not text or text.endswith("\n") else f"{text}\n[{note}]"
