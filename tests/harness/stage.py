"""A server for agents, and the folders of the agents that the tests deploy."""

import fcntl
import hashlib
import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from harness import CACHE, REPOSITORY, environment, require, wait_until

PROGRAMS = REPOSITORY / "tests/agents/programs"
GATEWAY_KEY = "sk-operator-0123456789"


def scripted(toml="", **files):
    return {
        "agent.toml": f'name = "scripted"\ncommand = ["python3", "agent.py"]\n{toml}',
        "agent.py": (PROGRAMS / "scripted_agent.py").read_text(),
        **files,
    }


def python_mounts(name):
    """The host's Python and one of its environments, at paths that hide nothing of an image."""
    packages = next(environment(name).glob("lib/python*/site-packages"))
    return [
        {"host_path": sys.base_prefix, "path": "/mnt/python"},
        {"host_path": str(packages), "path": "/mnt/packages"},
    ]


def on_environment(name, program):
    """The arguments of a deploy that runs `program` in the environment `name`."""
    python = f"/mnt/python/bin/python{sys.version_info.major}.{sys.version_info.minor}"
    variables = f'PYTHON = "{python}"\nPYTHONPATH = "/mnt/packages"\nLD_LIBRARY_PATH = "/mnt/python/lib"'
    toml = f'name = "{name}"\ncommand = ["{python}", "{program}"]\n[default_env_vars]\n{variables}'
    return {
        "folder": {"agent.toml": toml, program: (PROGRAMS / program).read_text()},
        "mounts": python_mounts(name),
    }


def on_node():
    source = PROGRAMS / "javascript"
    node = Path(shutil.which("node") or require("node")).resolve()
    require("npm")
    folder = (
        CACHE
        / "environments"
        / f"a2a-js-{hashlib.sha256((source / 'package-lock.json').read_bytes()).hexdigest()[:12]}"
    )
    folder.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            for name in ("package.json", "package-lock.json"):
                shutil.copy(source / name, folder)
            subprocess.run(["npm", "ci", "--silent", "--ignore-scripts"], cwd=folder, check=True, timeout=600)
            (folder / "complete").touch()
    toml = 'name = "javascript"\ncommand = ["/mnt/node/bin/node", "agent.js"]'
    files = {name: (source / name).read_text() for name in ("agent.js", "package.json")}
    mounts = [
        {"host_path": str(node.parents[1]), "path": "/mnt/node"},
        {"host_path": str(folder / "node_modules"), "path": "/opt/node_modules"},
    ]
    return {"folder": {"agent.toml": toml, **files}, "mounts": mounts}


def config(model):
    node = shutil.which("node")
    roots = [CACHE, sys.base_prefix, *([Path(node).resolve().parents[1]] if node else [])]
    CACHE.mkdir(parents=True, exist_ok=True)
    gateway = {"base_url": f"{model.url}/gateway", "key_env": "TEST_GATEWAY_KEY"}
    return {
        "calls": {"heartbeat_seconds": 1},
        "workspace": {"host_roots": [{"path": root, "read_only": True} for root in roots]},
        **model.network,
        "agents": {"restart_delay_seconds": 0.02, "max_restarts": 3, "model_gateway": gateway},
    }


def await_state(agent, state):
    wait_until(lambda: agent.refresh().state == state, what=f"the agent to be {state}")


def open_gate(yard, agent, name):
    yard.get(agent.info.sandbox_id).write_file(f"/tmp/{name}", b"")


def log_of(agent):
    return "".join(
        entry.output.data.decode() or f"[{entry.event.kind}] {entry.event.message}\n"
        for entry in agent.logs()
    )


class Model(ThreadingHTTPServer):
    """Stands in for a hosted model: it calls the shell tool once, and then repeats the tool's output."""

    def __init__(self, internet):
        super().__init__(("127.0.10.1", 0), _ModelHandler)
        internet.resolver.names["model.test"] = ["127.0.10.1"]
        self.socket = internet.authority.context("model.test").wrap_socket(self.socket, server_side=True)
        self.url = f"https://model.test:{self.server_port}"
        self.network = internet.config()
        #: The path and the Authorization header of each request.
        self.seen = []
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _ModelHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({"models": []})

    def do_POST(self):
        last = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]
        call = {
            "id": "1",
            "function": {"name": "shell", "arguments": json.dumps({"command": last["content"]})},
        }
        said = {"content": last["content"]} if last["role"] == "tool" else {"tool_calls": [call]}
        self.answer({"choices": [{"message": {"role": "assistant", **said}}]})

    def answer(self, value):
        self.server.seen.append((self.path, self.headers["Authorization"]))
        body = json.dumps(value).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
