"""A stand-in for Agent37 on loopback, written from its documented API. Instances are `local` sandboxes."""

import json
import re
import secrets
import threading
import time
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import sandyard
from harness import Server

KEY = "sk_live_stand_in_0123456789"
_OUTPUT_CAP = 512_000
_CREATE_FIELDS = {
    "template",
    "resources",
    "type",
    "user",
    "name",
    "metadata",
    "env",
    "network",
    "public_ports",
}


def error(status, code, message=""):
    return status, {"error": {"code": code, "message": message}}


class StandIn:
    """A context manager. `calls` lists `METHOD /path` of every request, with instance ids as `I`."""

    def __init__(self):
        self.instances = {}
        self.calls = []
        self.has_file_api = True
        self.knows_network = True
        self._boxes = {}
        self._faults = []

    def __enter__(self):
        with ExitStack() as stack:
            self._yard = stack.enter_context(Server()).client()
            http = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Handler))
            http.stand_in = self
            threading.Thread(target=http.serve_forever, args=(0.05,), daemon=True).start()
            stack.callback(http.shutdown)
            self.url = f"http://127.0.0.1:{http.server_port}"
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    @property
    def options(self):
        return {"api_key": KEY, "api_url": self.url, "instance_url": f"{self.url}/edge/{{id}}"}

    def fail(self, call, reply, *, act=False, times=1):
        """Gives the next such calls `reply`, a status and body, or None to cut the connection.

        With `act`, the call takes effect first.
        """
        self._faults += [(call, reply, act)] * times

    def reset(self):
        self._faults.clear()
        self.calls.clear()
        self.has_file_api = self.knows_network = True

    def destroy(self, instance_id):
        del self.instances[instance_id]
        self._boxes.pop(instance_id).delete()

    def answer(self, method, url, headers, body):
        parts = urlsplit(url)
        found = re.fullmatch(r"(/edge|/v1/instances)(?:/(\w+))?(.*)", parts.path)
        plane, instance_id, rest = found.groups()
        call = (
            f"{method} {rest}" if plane == "/edge" else f"{method} {plane}{'/I' if instance_id else ''}{rest}"
        )
        self.calls.append(call)
        fault = next((fault for fault in self._faults if fault[0] == call), None)
        if fault:
            self._faults.remove(fault)
            if not fault[2]:
                return fault[1]
        if plane == "/edge":
            reply = self._edge(call, instance_id, dict(parse_qsl(parts.query)), headers, body)
        elif headers.get("authorization") != f"Bearer {KEY}":
            reply = error(401, "invalid_api_key", f"{headers.get('authorization')} is not a key")
        else:
            reply = self._hosting(method, instance_id, rest, json.loads(body or "{}"))
        return fault[1] if fault else reply

    def create(self, request):
        env = request.get("env", {})
        bad_env = any(not re.fullmatch("[A-Z][A-Z0-9_]*", k) or len(v) > 4096 for k, v in env.items())
        if bad_env or len(env) > 64 or request.keys() - _CREATE_FIELDS:
            return error(400, "invalid_request", "bad env or an unknown field")
        instance_id = secrets.token_hex(5)
        self._boxes[instance_id] = self._yard.create(env=env)
        instance = {
            "id": instance_id,
            "status": "running",
            "status_reason": None,
            "url": f"{self.url}/edge/{instance_id}",
            "name": request.get("name"),
            "metadata": request.get("metadata"),
            "public_ports": [{"port": 8443}],
        }
        if self.knows_network:
            instance["network"] = request.get("network", "allow-all")
        self.instances[instance_id] = instance
        return 201, instance

    def _hosting(self, method, instance_id, rest, request):
        if not instance_id:
            return (
                self.create(request)
                if method == "POST"
                else (200, {"data": [*self.instances.values()][::-1]})
            )
        if (instance := self.instances.get(instance_id)) is None:
            return error(404, "not_found")
        box = self._boxes[instance_id]
        match method, rest:
            case "GET", "":
                return 200, instance
            case "DELETE", "":
                self.destroy(instance_id)
                return 200, {"id": instance_id, "deleted": True}
            case "POST", "/stop" | "/start":
                box.stop() if rest == "/stop" else box.start()
                instance["status"] = "stopped" if rest == "/stop" else "running"
                return 200, {"id": instance_id, "status": instance["status"]}
            case "POST", "/exec":
                return self._exec(instance, box, request)
            case "GET", "/logs":
                health = {"running": instance["status"] == "running", "oom_suspected": "oom" in instance}
                return 200, {
                    "logs": "booted\n",
                    "truncated": False,
                    "health": health,
                    "fetched_at": time.time(),
                }
            case "DELETE", "/public-ports/8443":
                instance["public_ports"] = []
                return 200, {"port": 8443, "deleted": True}
        return error(404, "not_found")

    def _exec(self, instance, box, request):
        command = request["command"]
        if instance["status"] != "running" or "\0" in command or request.get("user", "root") != "root":
            return error(400, "invalid_request", "the instance is not running, or the request is bad")
        try:
            result = box.exec(command)
        except sandyard.SandyardError:
            return error(502, "provisioning_failed")
        reply = {"exit_code": result.exit_code, "truncated": False}
        for name, data in (("stdout", result.stdout), ("stderr", result.stderr)):
            if len(data) > _OUTPUT_CAP:
                data, reply["truncated"] = data[:250_000] + b"\n[truncated]\n" + data[-250_000:], True
            reply[name] = data.decode(errors="replace")
        return 200, reply

    def _edge(self, call, instance_id, query, headers, body):
        if headers.get("x-agent37-key") != KEY:
            return 401, {"error": "invalid_api_key"}
        if instance_id not in self._boxes:
            return 404, {"error": "not_found"}
        if not self.has_file_api:
            return 502, {"error": "container_unreachable"}
        box, path = self._boxes[instance_id], query["path"]
        try:
            if call == "GET /v1/files/content":
                return 200, box.read_file(path)
            if call == "PUT /v1/files/content":
                box.write_file(path, body)
                return 200, {"path": path, "type": "file", "size": len(body)}
            return 200, {"path": path, "entries": [{"name": entry.name} for entry in box.list_dir(path)]}
        except sandyard.NotFound:
            return error(404, "file_not_found")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        self.close_connection = True
        with suppress(ConnectionError, EOFError):
            if reply := self.server.stand_in.answer(self.command, self.path, self.headers, self._body()):
                content = reply[1] if isinstance(reply[1], bytes) else json.dumps(reply[1]).encode()
                self.send_response(reply[0])
                self.send_header("content-length", str(len(content)))
                self.send_header("connection", "close")
                self.end_headers()
                self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = respond  # noqa: N815

    def _body(self):
        if self.headers.get("transfer-encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        pieces = []
        while line := self.rfile.readline():
            pieces.append(self.rfile.read(int(line, 16) + 2)[:-2])
            if not int(line, 16):
                return b"".join(pieces)
        raise EOFError

    def log_message(self, *_):
        pass
