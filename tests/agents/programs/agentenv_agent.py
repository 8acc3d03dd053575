"""An agent on the real AgentEnv protocol package, with every standard extension.

`show` gives its settings, `recall` its conversation, `write NAME TEXT` makes a file, `delegate PEER TEXT`
uses the package's own peer tools, and `exit` crashes it.
"""

import json
import os
from pathlib import Path

import httpx
from agentenv_protocol import a2a_agent as sdk
from agentenv_protocol.transfers import NamespaceUploader, download, upload
from pydantic import BaseModel

WORK, SKILLS = Path("/workspace"), Path("/tmp/skills")
INSTALL = [
    "mkdir -p {work_dir}/code && tar -xzf {agent_ctx_tar} -C {work_dir}/code",
    "cd {work_dir}/code; A2A_PORT={a2a_port} INSTALLED_AS={agent_name} ${{PYTHON}} agentenv_agent.py &",
]


class Config(sdk.AgentConfig):
    model: str | None = None
    system_prompt: str | None = None
    max_turns: int = 1
    api_key: sdk.WriteOnly[str | None] = None


class Sum(BaseModel, strict=True, extra="forbid"):
    numbers: list[int]


@sdk.a2a_agent(
    identity=sdk.AgentIdentity(name="agentenv", description="A test agent.", version="1.0.0"),
    config=Config,
    extensions=(
        sdk.MCP_CONFIG_V1,
        sdk.PEER_AGENTS_V1,
        sdk.TRIGGERS_V1,
        sdk.enable(sdk.TRAJECTORY_V1, live=True),
        sdk.enable(
            sdk.INSTALL_V1,
            install_commands_host=INSTALL,
            required_params_host=["work_dir", "agent_ctx_tar", "a2a_port", "agent_name"],
            a2a_port=8300,
        ),
    ),
)
class Agent(sdk.AgentEnvAgent):
    def __init__(self):
        self.history = {}
        self.changelog = None
        self.changes = 0

    async def run(self, request: sdk.TaskRequest[Config]) -> sdk.TaskResult:
        text = request.parts[0].text
        word, *arguments = text.split(" ", 2)
        history = self.history.setdefault(request.context_id, [])
        request.trajectory.set_format("test/1")
        request.trajectory.append({"heard": text})
        request.trajectory.append({"done": True})
        if word == "exit":
            os._exit(9)
        if word == "show":
            skills = {
                str(path.relative_to(SKILLS)): path.read_text()
                for path in SKILLS.rglob("*")
                if path.is_file()
            }
            shown = {
                "config": request.config.model_dump(),
                "mcp": dict(request.mcp_servers),
                "skills": [skill["name"] for skill in request.skills],
                "skill_files": skills,
                "installed_as": os.environ.get("INSTALLED_AS"),
            }
            return sdk.TaskResult.text(json.dumps(shown))
        if word == "recall":
            return sdk.TaskResult.text(json.dumps(history))
        history.append(text)
        if word == "delegate":
            answer = await self.ask_peer(request.mcp_servers["peer_agents"]["url"], *arguments)
            return sdk.TaskResult.text(f"{arguments[0]} said: {answer}")
        if word == "write":
            (WORK / arguments[0]).write_text(arguments[1])
            if self.changelog:
                await self.changelog.upload(f"{self.changes:06}", json.dumps(arguments).encode())
                self.changes += 1
        return sdk.TaskResult.text(text.upper())

    async def ask_peer(self, url, name, prompt):
        async def tool(tool_name, **arguments):
            call = {
                "jsonrpc": "2.0",
                "id": 1,
                "method": "tools/call",
                "params": {"name": tool_name, "arguments": arguments},
            }
            reply = await http.post(url, json=call, headers={"Accept": "application/json, text/event-stream"})
            result = reply.json()["result"]
            return (
                {"state": "error", "response": result["content"][0]["text"]}
                if result["isError"]
                else json.loads(result["content"][0]["text"])
            )

        async with httpx.AsyncClient(timeout=120) as http:
            outcome = await tool("peer_start_task", name=name, prompt=prompt)
            while task_id := outcome.get("task_id"):
                outcome = await tool("peer_get_task", task_id=task_id)
                if outcome["state"] not in ("submitted", "working"):
                    break
        return outcome.get("response") or outcome["artifacts"][0]["parts"][0]["text"]

    @sdk.extension(sdk.SKILL_CONFIG_V1.add.inline)
    async def add_text(self, request: sdk.InlineSkillRequest):
        (SKILLS / request.name).mkdir(parents=True, exist_ok=True)
        (SKILLS / request.name / "SKILL.md").write_text(request.skill_md)
        return {"name": request.name}

    @sdk.extension(sdk.SKILL_CONFIG_V1.add.bundle)
    async def add_bundle(self, request: sdk.BundleSkillRequest):
        for file in request.skill_bundle.files:
            (path := SKILLS / request.name / file.path).parent.mkdir(parents=True, exist_ok=True)
            await download(file.object, path)
        return {"name": request.name}

    @sdk.extension(sdk.SNAPSHOT_V1.save)
    async def save(self, request: sdk.ObjectSnapshotSaveRequest):
        written = {
            "trajectory": await upload(
                request.objects.trajectory, json.dumps(self.history[request.context_id]).encode()
            )
        }
        if request.objects.workspace:
            files = {path.name: path.read_text() for path in WORK.iterdir() if path.is_file()}
            written["workspace"] = await upload(request.objects.workspace, json.dumps(files).encode())
        return {"context_id": request.context_id, "objects": written}

    @sdk.extension(sdk.SNAPSHOT_V1.load)
    async def load(self, request: sdk.ObjectSnapshotLoadRequest):
        context_id = request.target_context_id or "restored"
        self.history[context_id] = await fetch(request.objects.trajectory)
        for name, text in (
            await fetch(request.objects.workspace) if request.objects.workspace else {}
        ).items():
            (WORK / name).write_text(text)
        return {"context_id": context_id}

    @sdk.extension(sdk.SNAPSHOT_V1.changelog.enable)
    async def enable_changelog(self, request: sdk.NamespaceChangelogEnableRequest):
        self.changelog = NamespaceUploader(request.write_namespace)
        return {"roots": request.roots or [str(WORK)]}

    @sdk.extension(sdk.SNAPSHOT_V1.changelog.apply)
    async def apply_changelog(self, request: sdk.ObjectChangelogApplyRequest):
        for increment in request.increments:
            name, text = await fetch(increment.object)
            (WORK / name).write_text(text)
        return {"count": len(request.increments)}

    @sdk.custom_extension(uri="urn:test:sums/v1", operation="add", method="POST", path="/sums", request=Sum)
    async def add(self, request: Sum):
        return {"sum": sum(request.numbers)}


async def fetch(source):
    await download(source, path := Path("/tmp/fetched"))
    return json.loads(path.read_text())


Agent().serve()
