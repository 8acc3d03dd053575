"""A whole A2A 0.3 agent on the standard library. It needs no model and no network."""

import json
import os
import socket
import uuid
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

Json = dict[str, Any]

PORT = int(os.environ.get("A2A_PORT", "8000"))
CARD = {
    "name": "hello",
    "description": "Says where it runs, and counts the words that it is sent.",
    "version": "1.0.0",
    "protocolVersion": "0.3.0",
    "url": f"http://127.0.0.1:{PORT}/a2a",
    "preferredTransport": "JSONRPC",
    "capabilities": {"streaming": True},
    "defaultInputModes": ["text/plain"],
    "defaultOutputModes": ["text/plain"],
    "skills": [{"id": "count", "name": "Count", "description": "Counts words.", "tags": ["example"]}],
}
MAX_TASKS = 1000
tasks: dict[str, Json] = {}


def answer(text: str) -> Iterator[str]:
    """Replace this with your own agent."""
    yield f"{os.environ.get('GREETING', 'Hello')} from {socket.gethostname()}! "
    count = len(text.split())
    yield f"You sent {count} word{'' if count == 1 else 's'}: {text}"


def work(message: Json) -> Iterator[Json]:
    """Runs a task, and yields its events."""
    ids = {"taskId": str(uuid.uuid4()), "contextId": message.get("contextId") or str(uuid.uuid4())}
    task = {
        "kind": "task",
        "id": ids["taskId"],
        "contextId": ids["contextId"],
        "status": {"state": "working"},
    }
    tasks[task["id"]] = task
    if len(tasks) > MAX_TASKS:
        tasks.pop(next(iter(tasks)), None)
    yield task
    parts: list[Json] = []
    task["artifacts"] = [{"artifactId": "answer", "parts": parts}]
    for piece in answer("".join(part.get("text", "") for part in message["parts"])):
        parts.append({"kind": "text", "text": piece})
        artifact = {"artifactId": "answer", "parts": parts[-1:]}
        yield {"kind": "artifact-update", **ids, "artifact": artifact, "append": len(parts) > 1}
    task["status"] = {"state": "completed"}
    yield {"kind": "status-update", **ids, "status": task["status"], "final": True}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        if self.path == "/.well-known/agent-card.json":
            self.send_json(CARD)
        else:
            self.send_error(404)

    def do_POST(self) -> None:
        call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        method, params, reply = call["method"], call.get("params", {}), {"jsonrpc": "2.0", "id": call["id"]}
        if method == "message/stream":
            self.send_events(reply | {"result": event} for event in work(params["message"]))
        elif method == "message/send":
            task, *_ = work(params["message"])
            self.send_json(reply | {"result": task})
        elif method != "tasks/get":
            self.send_json(reply | {"error": {"code": -32601, "message": "no such method"}})
        elif params["id"] in tasks:
            self.send_json(reply | {"result": tasks[params["id"]]})
        else:
            self.send_json(reply | {"error": {"code": -32001, "message": "no such task"}})

    def send_json(self, value: Json) -> None:
        body = json.dumps(value).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def send_events(self, events: Iterator[Json]) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Connection", "close")
        self.end_headers()
        for event in events:
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())


class Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128


if __name__ == "__main__":
    with Server(("127.0.0.1", PORT), Handler) as server:
        print(f"listening on port {PORT}", flush=True)
        server.serve_forever()
