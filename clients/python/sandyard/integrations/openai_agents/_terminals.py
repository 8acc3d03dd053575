"""Commands that a model starts, leaves running and comes back to."""

import asyncio
import time
from contextlib import suppress

from agents.sandbox.errors import PtySessionNotFoundError
from agents.sandbox.session import pty_types
from agents.sandbox.session.pty_types import PtyExecUpdate

from sandyard._async.process import AsyncProcess
from sandyard.errors import SandyardError
from sandyard.integrations._output import Excerpt, as_a_shell

#: Between two looks. The SDK then cuts it to the tokens that the model asked for.
_MAX_CHARACTERS = 1 << 20


class _Terminal:
    def __init__(self, process: AsyncProcess, tty: bool) -> None:
        self.process, self.tty = process, tty
        self.output = Excerpt(_MAX_CHARACTERS)
        self.last_used = time.monotonic()
        self.reader = asyncio.create_task(self._read())

    async def _read(self) -> tuple[int, bytes]:
        async for chunk in self.process:
            self.output.add(chunk)
        return as_a_shell(await self.process.wait())

    async def close(self) -> None:
        if not self.reader.done():
            with suppress(SandyardError):
                await self.process.kill()
        self.reader.cancel()
        await asyncio.gather(self.reader, return_exceptions=True)


class Terminals:
    def __init__(self) -> None:
        self._by_id: dict[int, _Terminal] = {}

    async def add(
        self, process: AsyncProcess, tty: bool, wait_ms: int, max_tokens: int | None
    ) -> PtyExecUpdate:
        number = pty_types.allocate_pty_process_id(set(self._by_id))
        terminal = self._by_id[number] = _Terminal(process, tty)
        if len(self._by_id) > pty_types.PTY_PROCESSES_MAX:
            ages = [(key, each.last_used, each.reader.done()) for key, each in self._by_id.items()]
            if stale := pty_types.process_id_to_prune_from_meta(ages):
                await self._by_id.pop(stale).close()
        return await self._look(number, terminal, pty_types.clamp_pty_yield_time_ms(wait_ms), max_tokens)

    async def write(self, number: int, text: str, wait_ms: int, max_tokens: int | None) -> PtyExecUpdate:
        if (terminal := self._by_id.get(number)) is None:
            raise PtySessionNotFoundError(session_id=number)
        if text:
            if not terminal.tty:
                # The SDK's tool looks for these words.
                raise RuntimeError("stdin is not available for this process")
            await terminal.process.write(text)
        wait_ms = pty_types.resolve_pty_write_yield_time_ms(yield_time_ms=wait_ms, input_empty=not text)
        return await self._look(number, terminal, wait_ms, max_tokens)

    async def close(self) -> None:
        terminals, self._by_id = self._by_id.values(), {}
        await asyncio.gather(*(terminal.close() for terminal in terminals))

    async def _look(
        self, number: int, terminal: _Terminal, wait_ms: int, max_tokens: int | None
    ) -> PtyExecUpdate:
        terminal.last_used = time.monotonic()
        await asyncio.wait([terminal.reader], timeout=wait_ms / 1000)
        if terminal.reader.cancelled():
            raise PtySessionNotFoundError(session_id=number)
        ended = terminal.reader.done()
        text, code = terminal.output.take(last=ended), None
        if ended:
            self._by_id.pop(number, None)
            code, notes = terminal.reader.result()
            text += notes.decode()
        text, tokens = pty_types.truncate_text_by_tokens(text, max_tokens)
        return PtyExecUpdate(None if ended else number, text.encode(), code, tokens)
