"""Every RPC in the descriptors refuses no token, a revoked one, and another tenant's."""

import grpc
import pytest
from google.protobuf.json_format import ParseDict

from harness import REPOSITORY, Server
from harness.admin import admin
from harness.protocol import METHODS, call, request_class

TRUE = {"argv": ["true"]}
MESSAGE = {"message": {"parts": [{"text": "hi"}]}}
FILES = {"files": [{"path": "run", "text": "#!/bin/sh"}]}
#: What a request needs to be valid, beyond naming the resource.
VALID = {
    "Exec": {"command": TRUE},
    "Run": {"command": TRUE},
    "ExposePort": {"port": 80},
    "RevokePort": {"exposure_id": "x"},
    "ApplyPatch": {"patch": "*** Begin Patch\n*** Add File: a\n+a\n*** End Patch"},
    "ForkSandbox": {"count": 1},
    "SetFileAttributes": {"attributes": {"mode": 0o600}},
    "UpdateAgentInstance": {"ttl": "60s"},
    "UpdateAgent": {"revision": 1},
    "SendAgentMessage": MESSAGE,
    "StreamAgentMessage": MESSAGE,
    "DecideAgentTriggers": {"turn": 1},
    "CallAgentExtension": {"extension": "urn:x", "operation": "get"},
    "InstallAgentTool": {"name": "tool", "files": FILES, "entry_point": "run"},
    "LoadAgentFiles": {"path": "/tmp/x", "files": FILES},
    "DeleteSecret": {"name": "OWNED"},
    "DeleteWorkspace": {"name": "owned"},
}
#: These name nothing of a tenant's: they make something new, or concern what all tenants share.
UNSCOPED = {
    *("PutSecret", "PutAgent", "UploadAgentObject", "StageArchive", "ImportSnapshot"),
    *("ListProviders", "PullImage", "ListImages"),
}
LISTINGS = {
    "ListSandboxes",
    "CountSandboxes",
    "ListSecrets",
    "ListSnapshots",
    "ListWorkspaces",
    "ListAgents",
    "ListAgentInstances",
}
ADMIN_ONLY = {"LoadImage", "RemoveImage", "PruneImages"} | {
    name for name, method in METHODS.items() if method.containing_service.name == "AdminService"
}


class World:
    def __init__(self, server, channel):
        self.channel = channel
        self.owner, self.stranger = server.token("owner"), server.token("stranger")
        revoked = admin(server.client(), "CreateToken", tenant="owner")
        admin(server.client(), "RevokeToken", id=revoked.token.id)
        self.revoked = revoked.secret
        self.yard = yard = server.client(self.owner)
        self.call("PutSecret", {"name": "OWNED", "value": "dmFsdWUtb2YtaXQ="}, token=self.owner)
        yard.create(workspace={"name": "owned"})
        box = yard.create()
        box.spawn("sleep 600", process_id="job", keep_stdin_open=True)
        instance = yard.agents.deploy(REPOSITORY / "examples/agents/hello")
        (agent,) = self.call("GetAgent", {"agent": instance.info.agent}, token=self.owner)[2]
        self.names = {
            "sandbox": box.id,
            "snapshot": box.snapshot().id,
            "instance": instance.id,
            "agent": instance.info.agent,
            "object_id": agent.version.folder.id,
        }

    def call(self, name, fields, token):
        return call(self.channel, METHODS[name], [ParseDict(fields, request_class(METHODS[name])())], token)

    def request_for(self, name):
        """A valid request that names one of the owner's resources."""
        sandbox = {"sandbox": self.names["sandbox"]}
        whole = {
            "CreateSandbox": {"spec": {"snapshot": self.names["snapshot"]}},
            "DeployAgent": {"agent": self.names["agent"]},
            "ExecInteractive": {"start": {**sandbox, "command": TRUE}},
            "TunnelPort": {"open": {**sandbox, "port": 80}},
            "UploadFile": {"header": {**sandbox, "path": "a"}},
            "UploadTree": {"header": {**sandbox, "path": "a"}},
        }
        if name in whole:
            return whole[name]
        usual = {"process_id": "job", "path": "a", "source": "a", "target": "b", "task_id": "t", **self.names}
        present = METHODS[name].input_type.fields_by_name
        if "context_id" in present and "task_id" not in present:
            usual["context_id"] = "c"
        return {field: value for field, value in usual.items() if field in present} | VALID.get(name, {})


@pytest.fixture(scope="module")
def world():
    with Server({"listen": "127.0.0.1:0"}) as server:
        options = [("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(server.addresses[1], options) as channel:
            yield World(server, channel)


@pytest.mark.parametrize("name", METHODS)
def test_no_token_and_a_revoked_one_are_refused(world, name):
    assert [world.call(name, {}, token)[0] for token in (None, world.revoked, "made-up")] == [
        "UNAUTHENTICATED"
    ] * 3


@pytest.mark.parametrize("name", sorted(ADMIN_ONLY))
def test_a_tenant_cannot_make_the_operators_calls(world, name):
    assert world.call(name, {}, world.stranger)[0] == "PERMISSION_DENIED"


@pytest.mark.parametrize("name", sorted(LISTINGS))
def test_listings_show_nothing_of_another_tenant(world, name):
    (own,), (foreign,) = (world.call(name, {}, token)[2] for token in (world.owner, world.stranger))
    assert own.ByteSize() > 0 and foreign.ByteSize() == 0


@pytest.mark.parametrize("name", sorted(METHODS.keys() - ADMIN_ONLY - LISTINGS - UNSCOPED))
def test_another_tenants_resource_is_not_found(world, name):
    code, text, _ = world.call(name, world.request_for(name), world.stranger)
    assert code == "NOT_FOUND", text
    assert world.yard.get(world.names["sandbox"]).state == "running"


def test_a_watch_shows_nothing_of_another_tenant(world):
    (first,) = world.call("WatchSandboxes", {}, world.stranger)[2]
    assert first.HasField("heartbeat")


def test_another_tenants_secret_cannot_be_used(world):
    code, text, _ = world.call("CreateSandbox", {"spec": {"secrets": [{"name": "OWNED"}]}}, world.stranger)
    assert code == "NOT_FOUND" and "OWNED" in text
