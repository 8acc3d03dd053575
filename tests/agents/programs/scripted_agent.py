"""A quick agent that does as it is told, and misbehaves on request. CARD chooses how its card is wrong."""

import json
import os
import socketserver
import subprocess
import sys
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler

PORT = int(os.environ["A2A_PORT"])
GOOD = {"name": "scripted", "protocolVersion": "0.3.0", "url": "/a2a", "capabilities": {"streaming": True}}
INSTALL = {
    "install_commands": [
        "docker exec -i {container} sh -c 'mkdir /app && tar -xzC /app' < {agent_ctx_tar}",
        "docker exec {container} httpd -p {a2a_port} -h /app",
    ],
    "a2a_port": 8300,
}
CARDS = {
    "installs": json.dumps(
        GOOD | {"capabilities": {"extensions": [{"uri": "urn:agentenv:install/v1", "params": INSTALL}]}}
    ),
    "good": json.dumps(GOOD),
    "polled": json.dumps(GOOD | {"capabilities": {}}),
    "elsewhere": json.dumps(GOOD | {"url": f"{os.environ.get('ELSEWHERE')}/a2a"}),
    "huge": json.dumps(GOOD | {"description": "x" * 2_000_000}),
    "html": "<html>hello</html>",
    "list": "[]",
    "deep": "[" * 100_000,
    "no address": json.dumps({"name": "scripted"}),
    "missing": None,
}
tasks, calls = {}, []


def task(state, text="", task_id="t"):
    said = {"role": "agent", "messageId": "m", "parts": [{"kind": "text", "text": text}]}
    return {"kind": "task", "id": task_id, "contextId": "c", "status": {"state": state, "message": said}}


def event(result):
    return f"data: {json.dumps({'jsonrpc': '2.0', 'id': 1, 'result': result})}\n\n".encode()


def finish_at(path, task_id):
    while not os.path.exists(path):
        time.sleep(0.02)
    tasks[task_id] = task("completed", "finished", task_id)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        card = CARDS[os.environ.get("CARD", "good")]
        if self.path.startswith("/.well-known/"):
            self.answer(card or "", status=200 if card else 404)
        else:
            self.answer(json.dumps({"path": self.path, "headers": dict(self.headers)}))

    def do_POST(self):
        call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if call["method"] == "tasks/get":
            found = tasks.get(call["params"]["id"])
            return (
                self.reply(result=found) if found else self.reply(error={"code": -32001, "message": "none"})
            )
        if not call["method"].startswith("message/"):
            return self.reply(error={"code": -32601, "message": "no such method"})
        word, _, rest = call["params"]["message"]["parts"][0]["text"].partition(" ")
        task_id = f"t{len(calls)}"
        calls.append(word)
        if word == "exit":
            print("about to crash", flush=True)
            os._exit(int(rest))
        if word == "raw":
            tasks["t"] = task("working")
            self.answer("", "text/event-stream" if call["method"] == "message/stream" else "application/json")
            return self.wfile.write(eval(rest))
        if word == "gate":
            tasks[task_id] = task("working", "halfway", task_id)
            threading.Thread(target=finish_at, args=[f"/tmp/{rest}", task_id], daemon=True).start()
            return self.reply(result=tasks[task_id])
        if word == "fetch":
            request = urllib.request.Request(
                os.path.expandvars(rest),
                headers={"Authorization": os.path.expandvars("Bearer $LITELLM_API_KEY")},
            )
            text = urllib.request.urlopen(request).read().decode()
        else:
            text = (
                subprocess.getoutput(rest)
                if word == "sh"
                else {"calls": str(len(calls)), "headers": str(self.headers)}.get(word, rest)
            )
        tasks[task_id] = task("completed", text, task_id)
        return self.reply(result=tasks[task_id])

    def reply(self, **members):
        self.answer(json.dumps({"jsonrpc": "2.0", "id": 1, **members}))

    def answer(self, body, kind="application/json", status=200):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True


if os.path.exists("/workspace/broken"):
    sys.exit("it cannot start any more")
print(f"started on {PORT}", flush=True)
Server(("127.0.0.1", PORT), Handler).serve_forever()
