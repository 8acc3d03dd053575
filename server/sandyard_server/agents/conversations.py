"""Messages and tasks. The server holds each exchange itself, so a caller that drops cancels nothing."""

import asyncio
import contextlib
import hashlib
import uuid
from collections.abc import AsyncGenerator, Callable

from google.protobuf.duration_pb2 import Duration

from sandyard.errors import AlreadyExists, DeadlineExceeded, InvalidArgument, SandyardError, Unavailable
from sandyard.v1 import agent_message_pb2 as pb
from sandyard_server import checks
from sandyard_server.agents.a2a.client import A2AClient, task_id_of
from sandyard_server.agents.extensions.state import MAX_ID, required_id
from sandyard_server.agents.instance import Instance
from sandyard_server.agents.supervisor import Supervisor
from sandyard_server.tasks import Tasks, wait_for_result

Events = AsyncGenerator[pb.AgentEvent, None]

_REMEMBERED_IDS = 1024
_REMEMBERED_BYTES = 16 << 10
_MAX_MESSAGE = 3 << 20
_MAX_TEXT = 256 << 10


class Conversations:
    def __init__(self, supervisor: Supervisor, tasks: Tasks) -> None:
        self._supervisor = supervisor
        self._tasks = tasks

    async def send(
        self, instance: Instance, request: pb.SendAgentMessageRequest
    ) -> pb.SendAgentMessageResponse:
        wait = not request.return_immediately

        async def ask(client: A2AClient) -> Events:
            yield (first := await client.send(request.message, wait=True))
            async for task in client.poll(first.task):
                yield pb.AgentEvent(task=task)

        def begin(client: A2AClient) -> Events:
            return client.begin(request.message)

        last = pb.AgentEvent()
        events = self._exchange(instance, request.message, _seconds(request), ask if wait else begin)
        async with contextlib.aclosing(events):
            async for event in events:
                last = event
                if not wait:
                    break
        if last.HasField("message"):
            return _with_text(pb.SendAgentMessageResponse(message=last.message))
        return _with_text(pb.SendAgentMessageResponse(task=last.task))

    def stream(self, instance: Instance, request: pb.StreamAgentMessageRequest) -> Events:
        return self._exchange(
            instance, request.message, _seconds(request), lambda client: client.stream(request.message)
        )

    async def get(self, instance: Instance, task_id: str, history_length: int | None = None) -> pb.AgentTask:
        required_id("task_id", task_id)
        checks.between("history_length", history_length or 0, 0, 1_000_000)
        async with self._supervisor.use(instance) as run:
            return await run.client.get(task_id, history_length)

    async def cancel(self, instance: Instance, task_id: str) -> pb.AgentTask:
        required_id("task_id", task_id)
        async with self._supervisor.use(instance) as run:
            return await run.client.cancel(task_id)

    async def attach(self, instance: Instance, task_id: str) -> Events:
        required_id("task_id", task_id)
        async with (
            self._supervisor.use(instance) as run,
            contextlib.aclosing(run.client.follow(task_id)) as events,
        ):
            async for event in events:
                instance.saw(event)
                yield event

    async def _exchange(
        self,
        instance: Instance,
        message: pb.AgentMessage,
        seconds: float | None,
        ask: Callable[[A2AClient], Events],
    ) -> Events:
        _admit(message)
        digest = hashlib.blake2b(message.SerializeToString(deterministic=True), digest_size=16).digest()
        if earlier := instance.sent.get(message.id):
            if earlier[0] != digest:
                raise AlreadyExists("message.id: it was used before for another message", field="message.id")
            events = self._repeat(instance, earlier[1])
        else:
            first: asyncio.Future[pb.AgentEvent] = asyncio.get_running_loop().create_future()
            instance.sent[message.id] = digest, first
            if len(instance.sent) > _REMEMBERED_IDS:
                instance.sent.popitem(last=False)
            relay = _Relay()
            self._tasks.spawn(
                self._deliver(instance, message.id, ask, first, relay), f"message to {instance.id}"
            )
            events = relay.events()
        deadline = None if seconds is None else asyncio.get_running_loop().time() + seconds
        task_id = ""
        async with contextlib.aclosing(events):
            while True:
                try:
                    async with asyncio.timeout_at(deadline):
                        event = await anext(events, None)
                except TimeoutError:
                    what = f"task {task_id}" if task_id else f"message {message.id}"
                    problem = f"the call timed out after {seconds:g} seconds; {what} is not cancelled"
                    raise DeadlineExceeded(problem, task_id=task_id, message_id=message.id) from None
                if event is None:
                    return
                task_id = task_id or task_id_of(event)[:MAX_ID]
                yield event

    async def _deliver(
        self,
        instance: Instance,
        message_id: str,
        ask: Callable[[A2AClient], Events],
        first: asyncio.Future[pb.AgentEvent],
        relay: "_Relay",
    ) -> None:
        ending: SandyardError | None = Unavailable(
            "the exchange was interrupted; get the task to see where it is"
        )
        may_have_arrived = False
        try:
            async with self._supervisor.use(instance) as run, contextlib.aclosing(ask(run.client)) as events:
                may_have_arrived = True
                async for event in events:
                    instance.saw(event)
                    if not first.done():
                        first.set_result(_to_remember(event))
                    await relay.offer(event)
            ending = None
        except SandyardError as error:
            ending = error
            may_have_arrived &= not isinstance(error, InvalidArgument)
        finally:
            if ending and not first.done():
                first.set_exception(ending)
                first.exception()
                if not may_have_arrived:
                    instance.sent.pop(message_id, None)
            relay.finish(ending)

    async def _repeat(self, instance: Instance, first: asyncio.Future[pb.AgentEvent]) -> Events:
        event = await wait_for_result(first)
        if event.HasField("message"):
            yield event
        elif not event.task.id:
            raise AlreadyExists(
                "message.id: it has been sent and answered, and the answer was too large to keep"
            )
        else:
            async with contextlib.aclosing(self.attach(instance, event.task.id)) as events:
                async for event in events:
                    yield event


class _Relay:
    """Hands events to a caller at its pace, and drops them once it has gone."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[pb.AgentEvent | SandyardError | None] = asyncio.Queue()
        self._room = asyncio.Semaphore(4)
        self._abandoned = False

    async def offer(self, event: pb.AgentEvent) -> None:
        if not self._abandoned:
            await self._room.acquire()
            self._queue.put_nowait(event)

    def finish(self, error: SandyardError | None) -> None:
        self._queue.put_nowait(error)

    async def events(self) -> Events:
        try:
            while (item := await self._queue.get()) is not None:
                if isinstance(item, SandyardError):
                    raise item
                self._room.release()
                yield item
        finally:
            self._abandoned = True
            self._room.release()


def _seconds(request: pb.SendAgentMessageRequest | pb.StreamAgentMessageRequest) -> float | None:
    timeout: Duration = request.timeout
    return checks.seconds("timeout", timeout) if request.HasField("timeout") else None


def _admit(message: pb.AgentMessage) -> None:
    checks.between("message (its size in bytes)", message.ByteSize(), 0, _MAX_MESSAGE)
    checks.between("message.parts (their number)", len(message.parts), 1, 1024)
    checks.enum("message.role", message.role, pb.AgentMessage.Role)
    for name in ("id", "context_id", "task_id"):
        checks.text(f"message.{name}", getattr(message, name), MAX_ID)
    for index, part in enumerate(message.parts):
        checks.text(f"message.parts[{index}].filename", part.filename, checks.MAX_PATH)
        checks.text(f"message.parts[{index}].media_type", part.media_type, 255)
    message.id = message.id or str(uuid.uuid4())


def _to_remember(event: pb.AgentEvent) -> pb.AgentEvent:
    if event.HasField("message") and event.ByteSize() <= _REMEMBERED_BYTES:
        return event
    return pb.AgentEvent(task=pb.AgentTask(id=task_id_of(event)[:MAX_ID]))


def _with_text(reply: pb.SendAgentMessageResponse) -> pb.SendAgentMessageResponse:
    task = reply.task
    produced = "".join(part.text for artifact in task.artifacts for part in artifact.parts)
    said = "".join(part.text for part in (*reply.message.parts, *task.status_message.parts))
    text = produced if produced and (task.state == pb.AGENT_TASK_STATE_COMPLETED or not said) else said
    if len(data := text.encode()) > _MAX_TEXT and reply.ByteSize() + len(data) > (4 << 20) - 1024:
        text, reply.text_truncated = data[:_MAX_TEXT].decode(errors="ignore"), True
    reply.text = text
    return reply
