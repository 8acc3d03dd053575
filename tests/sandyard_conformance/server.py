"""A real `sandyard serve` process with a state folder and config of its own."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from sandyard import Client, SandyardError
from sandyard_conformance.waiting import wait_until


class Server:
    """`config` is the TOML file as a dict. `prefix` goes before the command, and must exec it.

    Leaving the `with` block deletes every sandbox, stops the server, and fails if it logged a crash.
    """

    def __init__(self, config=None, *, args=(), env=None, prefix=(), python=sys.executable, user=None):
        self.root = Path(tempfile.mkdtemp(prefix="yard-"))
        self.state_dir = self.root / "state"
        self.config = config or {}
        self.process = None
        self.addresses = []
        self.expects_crashes = False
        self._user = user
        self._command = [
            *prefix,
            str(python),
            "-m",
            "sandyard",
            "serve",
            "--config",
            str(self.root / "config.toml"),
            *args,
        ]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("SANDYARD_")}
        self.env = {**inherited, "SANDYARD_STATE_DIR": str(self.state_dir), **(env or {})}
        self._clients = []
        self._tenants = {}
        if user is not None:
            os.chown(self.root, user, user)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self._remove()
            raise

    def __exit__(self, *_):
        try:
            if not self.running:
                self.start()
            self.delete_everything()
            self.stop()
            crashes = [line for line in self.log.splitlines() if "Traceback (most recent call last)" in line]
            assert self.expects_crashes or not crashes, "the server logged a crash:\n" + crashes[0].replace(
                "\\n", "\n"
            )
        finally:
            self._remove()

    @property
    def address(self):
        return self.addresses[0]

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def pid(self):
        return self.process.pid

    @property
    def log(self):
        return (self.root / "server.log").read_text(errors="replace")

    def start(self):
        (self.root / "config.toml").write_text(
            "".join(f"{_toml(k)} = {_toml(v)}\n" for k, v in self.config.items())
        )
        announcement = self.state_dir / "addresses"
        announcement.unlink(missing_ok=True)
        identity = {} if self._user is None else {"user": self._user, "group": self._user, "extra_groups": []}
        with (self.root / "server.log").open("ab") as log:
            self.process = subprocess.Popen(
                self._command,
                env=self.env,
                cwd=self.root,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **identity,
            )

        def announced():
            assert self.running, f"the server ended while starting:\n{self.log[-4000:]}"
            return announcement.exists() and announcement.read_text().split()

        self.addresses = wait_until(announced, 120, "the server to listen")
        return self

    def stop(self):
        if self.running:
            self.process.send_signal(signal.SIGTERM)
            self.process.wait(60)

    def kill(self):
        if self.running:
            self.process.kill()
            self.process.wait(60)

    def restart(self):
        """As after a crash."""
        self.kill()
        return self.start()

    def client(self, token=None, **options):
        """Without a token it is the admin of the default tenant."""
        self._clients.append(client := Client(self.address, token, **options))
        return client

    def token(self, tenant, role="ROLE_NORMAL"):
        from sandyard.v1 import admin_service_pb2, admin_service_pb2_grpc

        rpc = self.client().rpc
        request = admin_service_pb2.CreateTokenRequest(tenant=tenant, role=role)
        self._tenants[tenant] = None
        return rpc.call(rpc.stub(admin_service_pb2_grpc.AdminServiceStub).CreateToken, request).secret

    def cli(self, *args, **options):
        options = {"capture_output": True, "timeout": 120, "env": self.env, **options}
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        return subprocess.run([sys.executable, "-m", "sandyard", *map(str, args)], **options)

    def memory_mib(self):
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split("VmRSS:")[1].split()[0]) / 1024

    def delete_everything(self):
        from sandyard.v1 import admin_service_pb2, admin_service_pb2_grpc
        from sandyard.v1.sandbox_service_pb2 import DeleteSandboxRequest

        rpc = self.client().rpc
        admin = rpc.stub(admin_service_pb2_grpc.AdminServiceStub)
        with contextlib.suppress(SandyardError):
            for pool in rpc.call(admin.ListPools, admin_service_pb2.ListPoolsRequest()).pools:
                rpc.call(
                    admin.SetPool, admin_service_pb2.SetPoolRequest(profile=pool.profile, tenant=pool.tenant)
                )
        for token in (None, *map(self.token, list(self._tenants))):
            yard = self.client(token)
            for box in yard.list():
                yard.rpc.call(
                    yard.rpc.sandboxes.DeleteSandbox, DeleteSandboxRequest(sandbox=box.id, force=True)
                )

    def _remove(self):
        self.kill()
        for client in self._clients:
            client.close()
        shutil.rmtree(self.root, ignore_errors=True)


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(k)} = {_toml(v)}" for k, v in value.items() if v is not None) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value, ensure_ascii=False)
