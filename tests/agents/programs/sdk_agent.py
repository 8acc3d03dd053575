"""An agent on the real `a2a-sdk`, of whichever version is installed. Its card names its own address.

`ask` waits for input, `fail` fails, `plain` answers without a task, `gate NAME` works until /tmp/NAME exists,
`slow A B` is silent before and after an update, and anything else comes back part for part.
"""

import asyncio
import os
import uuid
from importlib.metadata import version

import uvicorn
from a2a import types
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater

PORT = int(os.environ["A2A_PORT"])
OWN_URL = f"http://127.0.0.1:{PORT}/rpc/v1"
NEW = not version("a2a-sdk").startswith("0.")

if NEW:
    from a2a.helpers.proto_helpers import new_task_from_user_message as new_task
    from a2a.helpers.proto_helpers import new_text_message as say
    from a2a.helpers.proto_helpers import new_text_part as text_part

    WORKING = types.TaskState.TASK_STATE_WORKING
else:
    from a2a.utils import new_agent_text_message as say
    from a2a.utils import new_task

    WORKING = types.TaskState.working

    def text_part(text):
        return types.Part(root=types.TextPart(text=text))


class Executor(AgentExecutor):
    async def execute(self, context, queue):
        word, *arguments = context.get_user_input().split() or [""]
        if word == "plain":
            return await queue.enqueue_event(say("no task was needed"))
        if not context.current_task:
            await queue.enqueue_event(new_task(context.message))
        task = TaskUpdater(queue, context.task_id, context.context_id)
        last = {} if NEW else {"final": True}
        if word == "ask":
            return await task.requires_input(task.new_agent_message([text_part("which one?")]), **last)
        if word == "fail":
            return await task.failed(task.new_agent_message([text_part("it broke")]))
        parts = list(context.message.parts)
        if word == "slow":
            await asyncio.sleep(float(arguments[0]))
        if word in ("slow", "gate"):
            await task.update_status(WORKING, task.new_agent_message([text_part("halfway")]))
            parts = [text_part("finished")]
        if word == "slow":
            await asyncio.sleep(float(arguments[1]))
        while word == "gate" and not os.path.exists(f"/tmp/{arguments[0]}"):
            await asyncio.sleep(0.02)
        await task.add_artifact(parts, artifact_id=str(uuid.uuid4()), name="answer")
        return await task.complete()

    async def cancel(self, context, queue):
        await TaskUpdater(queue, context.task_id, context.context_id).cancel()


common = {
    "name": "sdk",
    "description": "A test agent.",
    "version": "1.0.0",
    "default_input_modes": ["text/plain"],
    "default_output_modes": ["text/plain"],
    "skills": [],
}
if NEW:
    from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
    from starlette.applications import Starlette

    card = types.AgentCard(
        **common,
        capabilities=types.AgentCapabilities(streaming=True, extended_agent_card=True),
        supported_interfaces=[
            types.AgentInterface(
                url=f"127.0.0.1:{PORT + 1}", protocol_binding="GRPC", protocol_version="1.0"
            ),
            types.AgentInterface(url=OWN_URL, protocol_binding="JSONRPC", protocol_version="1.0"),
        ],
    )
    handler = DefaultRequestHandler(Executor(), InMemoryTaskStore(), card, extended_agent_card=card)
    app = Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/rpc/v1")])
else:
    from a2a.server.apps import A2AStarletteApplication

    card = types.AgentCard(
        **common,
        url=OWN_URL,
        capabilities=types.AgentCapabilities(streaming=True),
        additional_interfaces=[types.AgentInterface(url=OWN_URL, transport="JSONRPC")],
    )
    app = A2AStarletteApplication(card, DefaultRequestHandler(Executor(), InMemoryTaskStore())).build(
        rpc_url="/rpc/v1"
    )

uvicorn.run(app, host="127.0.0.1", port=PORT, log_level="warning")
