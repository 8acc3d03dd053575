"""Deploying and messaging the example agent, beside the same agent as a bare process."""

import http.client
import json
import socket
import subprocess
import sys
import time
from urllib.parse import urlsplit

from benchmarks.report import Report, milliseconds
from harness import REPOSITORY, Server

FOLDER = REPOSITORY / "examples/agents/hello"
DEPLOY, MESSAGE = "until the agent's card answers, ms", "one A2A message, ms"
_MESSAGE = {"messageId": "m", "role": "user", "parts": [{"kind": "text", "text": "hi"}]}
BODY = json.dumps(
    {"jsonrpc": "2.0", "id": 1, "method": "message/send", "params": {"message": _MESSAGE}}
).encode()


def run(report: Report) -> None:
    with Server() as server:
        yard = server.client()
        for number in range(11):
            start = time.perf_counter()
            agent = yard.agents.deploy(FOLDER)
            deployed = time.perf_counter()
            bare, port = _start_bare()
            if number:
                report.add(DEPLOY, "deployed", (deployed - start) * 1000)
                report.add(DEPLOY, "bare process", (time.perf_counter() - deployed) * 1000)
            for subject, url in (
                ("through its A2A URL", agent.url()),
                ("bare process", f"http://127.0.0.1:{port}"),
            ):
                _messages(report, subject, url)
            bare.kill()
            bare.wait()
            agent.delete()
    report.at_most(
        "a deploy adds", report.median(DEPLOY, "deployed") - report.median(DEPLOY, "bare process"), 100, "ms"
    )
    added = report.median(MESSAGE, "through its A2A URL") - report.median(MESSAGE, "bare process")
    report.at_most("the A2A URL adds to a message", added, 3, "ms")


def _start_bare() -> tuple[subprocess.Popen[bytes], int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    quiet = subprocess.DEVNULL
    python = f"{sys.base_prefix}/bin/python3"
    bare = subprocess.Popen(
        [python, "agent.py"], cwd=FOLDER, env={"A2A_PORT": str(port)}, stdout=quiet, stderr=quiet
    )
    for _ in range(10_000):
        try:
            _request(http.client.HTTPConnection("127.0.0.1", port), "/.well-known/agent-card.json")
            return bare, port
        except ConnectionRefusedError:
            time.sleep(0.001)
    bare.kill()
    raise TimeoutError("the bare agent never listened")


def _messages(report: Report, subject: str, url: str) -> None:
    base = urlsplit(url)
    link = http.client.HTTPConnection(base.netloc)
    path = urlsplit(_request(link, base.path.rstrip("/") + "/.well-known/agent-card.json")["url"]).path
    report.add(
        MESSAGE, subject, *(milliseconds(lambda: _request(link, path, BODY)["result"]) for _ in range(50))
    )
    link.close()


def _request(link: http.client.HTTPConnection, path: str, body: bytes | None = None) -> dict:
    link.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
    return json.loads(link.getresponse().read())
