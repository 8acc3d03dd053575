"""One run of an agent's process, from its start to its end."""

import asyncio
import contextlib
import signal
import time

from sandyard.errors import AgentError, FailedPrecondition, NotFound, SandyardError, Unavailable
from sandyard.v1.sandbox_pb2 import SANDBOX_STATE_RUNNING
from sandyard_server.agents.a2a.card import Card
from sandyard_server.agents.a2a.client import A2AClient
from sandyard_server.agents.a2a.http import AgentHttp
from sandyard_server.agents.extensions.operations import Extensions
from sandyard_server.sandboxes import Live, Sandboxes
from sandyard_server.sandboxes.endings import describe_result
from sandyard_server.tasks import Tasks

#: Some servers listen a moment before their routes exist.
_CARD_GRACE = 1.0
_DAEMON_CHECK_SECONDS = 1.0
_PATIENCE = 5
_TAIL_BYTES = 1000


async def is_listening(live: Live, port: int) -> bool:
    try:
        _, writer = await live.connection.dial(port)
    except FailedPrecondition:
        return False
    writer.close()
    return True


async def serves_card(live: Live, port: int) -> bool:
    async with contextlib.aclosing(AgentHttp(live.connection, port)) as http:
        try:
            await http.card()
        except FailedPrecondition:
            return False
    return True


def last_lines(output: bytes) -> str:
    """The end of some output, as the end of an error's message."""
    lines = output[-_TAIL_BYTES:].decode(errors="replace").strip().splitlines()
    # The first may have been cut.
    lines = lines[len(output) >= _TAIL_BYTES and len(lines) > 1 :][-20:]
    return ". Its last output:\n" + "\n".join(lines) if lines else ", and printed nothing"


class Run:
    card: Card
    client: A2AClient
    extensions: Extensions

    def __init__(
        self, sandboxes: Sandboxes, tasks: Tasks, live: Live, process_id: str, port: int, *, detached: bool
    ) -> None:
        self.live = live
        self.port = port
        self.http = AgentHttp(live.connection, port)
        self.started_at = time.monotonic()
        self._sandboxes = sandboxes
        self._process_id = process_id
        self._has_card = False
        #: Copies the output into the log, and gives how the process ended, as in "exited with code 3".
        self.ended = tasks.spawn(self._follow(detached), f"follow {process_id}")

    def use_card(self, card: Card) -> None:
        self.card, self._has_card = card, True
        self.client = A2AClient(self.http, card)
        self.extensions = Extensions(self.http, card)

    async def wait_for_card(self, seconds: float) -> None:
        """Returns as soon as the card answers, and fails as soon as the process ends."""
        seen = [f"nothing listened on port {self.port}"]
        asking = asyncio.create_task(self._ask_for_card(seen))
        try:
            await asyncio.wait([asking, self.ended], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            if asking.done() and isinstance(asking.exception(), Unavailable):
                await asyncio.wait([self.ended], timeout=_PATIENCE)
            if self.ended.done():
                raise await self.crash("before its card answered")
            if not asking.done():
                problem = (
                    f"the agent was not ready in {seconds:g} seconds: {seen[-1]}{await self._last_output()}"
                )
                raise AgentError(problem, problem="not_ready")
            self.use_card(asking.result())
        finally:
            asking.cancel()
            await asyncio.gather(asking, return_exceptions=True)

    async def crash(self, when: str) -> AgentError:
        how = "was stopped" if self.ended.cancelled() else self.ended.result()
        return AgentError(f"the agent {how} {when}{await self._last_output()}", problem="crashed")

    async def end(self, grace: float) -> None:
        """Ends the process and every descendant, and lets the log take its last output."""
        with contextlib.suppress(SandyardError, TimeoutError):
            async with asyncio.timeout(grace + _PATIENCE):
                if grace and not self.ended.done():
                    await self.live.connection.signal(self._process_id, signal.SIGTERM)
                    await asyncio.wait([self.ended], timeout=grace)
                await self.live.connection.signal(self._process_id, signal.SIGKILL)
                await asyncio.wait([self.ended])
        await self.close()

    async def close(self) -> None:
        """Lets go of the process, which runs on."""
        self.ended.cancel()
        await self.http.aclose()

    async def _ask_for_card(self, seen: list[str]) -> Card:
        missing_since = None
        while True:
            try:
                return await self.http.card()
            except AgentError as error:
                problem = error.details["problem"]
                if problem == "no_card":
                    missing_since = missing_since or time.monotonic()
                    if time.monotonic() - missing_since > _CARD_GRACE:
                        raise
                elif problem not in ("card_late", "connection_lost"):
                    raise
                seen[:] = [error.message]
            except FailedPrecondition:
                pass
            # Quick for an agent that starts quickly, and cheap for one that does not.
            await asyncio.sleep(min(max(0.004, (time.monotonic() - self.started_at) / 50), 0.05))

    async def _follow(self, detached: bool) -> str:
        generation = self.live.sandbox.generation
        while True:
            try:
                result = await self._sandboxes.capture(self.live, self._process_id)
                if not (detached and result.HasField("exited") and result.exited.code == 0):
                    return describe_result(result)
                while not self._has_card or await is_listening(self.live, self.port):  # noqa: ASYNC110
                    await asyncio.sleep(_DAEMON_CHECK_SECONDS)
                return "stopped listening"
            except NotFound:
                return "was lost: its sandbox no longer knows it"
            except SandyardError:
                await asyncio.sleep(0.1)
                entry = self._sandboxes.roster.get(self.live.sandbox.id)
                if (
                    not entry
                    or entry.state != SANDBOX_STATE_RUNNING
                    or entry.sandbox.generation != generation
                ):
                    return "ended with its sandbox"
                await asyncio.sleep(0.4)

    async def _last_output(self) -> str:
        entries = self._sandboxes.logs.read(self.live.sandbox.id, tail=200)
        pieces = [
            entry.output.data[-_TAIL_BYTES:]
            async for entry in entries
            if entry.process_id == self._process_id
        ]
        return last_lines(b"".join(pieces))
