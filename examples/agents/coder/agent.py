"""A coding agent: a model, one shell tool and a loop. It answers each A2A message with a message."""

import json
import os
import subprocess
import urllib.error
import urllib.request
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Json = dict[str, Any]

MAX_STEPS = 40
MAX_OUTPUT = 20_000
COMMAND_SECONDS = 300
INSTRUCTIONS = "You are a careful programmer. Work in /workspace with the shell tool, then report briefly."
SHELL_TOOL = {
    "type": "function",
    "function": {
        "name": "shell",
        "description": "Runs a shell command in /workspace, and returns its exit status and output.",
        "parameters": {
            "type": "object",
            "properties": {"command": {"type": "string"}},
            "required": ["command"],
        },
    },
}
CARD = {
    "name": "coder",
    "description": "Solves coding tasks in /workspace with a model and a shell.",
    "version": "1.0.0",
    "protocolVersion": "0.3.0",
    "url": "/",
    "capabilities": {"streaming": False},
    "defaultInputModes": ["text/plain"],
    "defaultOutputModes": ["text/plain"],
    "skills": [{"id": "code", "name": "Code", "description": "Writes and runs code.", "tags": ["coding"]}],
}
conversations: dict[str, list[Json]] = {}


def ask_model(history: list[Json]) -> Json:
    request = urllib.request.Request(
        f"{os.environ['MODEL_BASE_URL']}/chat/completions",
        json.dumps(
            {"model": os.environ["DEFAULT_MODEL"], "messages": history, "tools": [SHELL_TOOL]}
        ).encode(),
        {"Authorization": f"Bearer {os.environ['MODEL_KEY']}", "Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request, timeout=600) as response:
        return dict(json.load(response)["choices"][0]["message"])


def run_tool(arguments: str) -> str:
    try:
        command = json.loads(arguments)["command"]
    except (ValueError, KeyError, TypeError):
        return "error: the arguments must be a JSON object with `command`"
    print(f"$ {command}", flush=True)
    try:
        done = subprocess.run(
            command, shell=True, cwd="/workspace", input=b"", capture_output=True, timeout=COMMAND_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"error: the command took more than {COMMAND_SECONDS} seconds"
    return f"exit {done.returncode}\n{(done.stdout + done.stderr)[-MAX_OUTPUT:].decode(errors='replace')}"


def solve(context_id: str, request: str) -> str:
    history = conversations.setdefault(context_id, [{"role": "system", "content": INSTRUCTIONS}])
    history.append({"role": "user", "content": request})
    for _ in range(MAX_STEPS):
        history.append(reply := ask_model(history))
        if not reply.get("tool_calls"):
            return reply.get("content") or ""
        for call in reply["tool_calls"]:
            result = run_tool(call["function"]["arguments"])
            history.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return f"I stopped after {MAX_STEPS} steps. Send another message to go on."


def handle(call: Json) -> Json:
    if call["method"] != "message/send":
        return {"error": {"code": -32601, "message": "this agent takes only message/send"}}
    message = call["params"]["message"]
    context_id = message.get("contextId") or str(uuid.uuid4())
    try:
        text = solve(context_id, "".join(part.get("text", "") for part in message["parts"]))
    except urllib.error.URLError as error:
        return {"error": {"code": -32603, "message": f"the model could not be asked: {error}"}}
    ids = {"messageId": str(uuid.uuid4()), "contextId": context_id}
    return {"result": {"kind": "message", "role": "agent", "parts": [{"kind": "text", "text": text}], **ids}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.reply(CARD)

    def do_POST(self) -> None:
        call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.reply({"jsonrpc": "2.0", "id": call["id"], **handle(call)})

    def reply(self, value: Json) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(os.environ["A2A_PORT"])), Handler).serve_forever()
