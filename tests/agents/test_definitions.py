"""Definitions, objects, listings and who may see them."""

import pytest

from harness.stage import scripted
from sandyard import (
    Aborted,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
)
from sandyard.v1 import agent_pb2, agent_service_pb2


def test_versions_are_immutable_and_a_repeat_makes_none(yard, deploy):
    agents = yard.agents
    one, two = scripted('env.V = "one"'), scripted('env.V = "two"')
    reordered = dict(reversed(one.items()))
    assert [agents.put(folder, "versioned").version for folder in (one, reordered, two)] == [1, 1, 2]
    old, new = deploy(agent="versioned", version=1), deploy(agent="versioned")
    assert [agent.send("sh echo $V").text for agent in (old, new)] == ["one", "two"]
    with pytest.raises(FailedPrecondition, match=new.id):
        agents.delete_definition("versioned", 2)
    new.delete()
    agents.delete_definition("versioned", 2)
    assert agents.definition("versioned").agent.latest_version == 1
    assert agents.put(two, "versioned").version == 3
    assert [version.version for version in agents.versions("versioned")] == [3, 1]
    old.delete()
    for _ in range(2):
        agents.delete_definition("versioned", missing_ok=True)
    with pytest.raises(NotFound):
        agents.delete_definition("versioned")


def test_metadata_changes_by_compare_and_swap(yard):
    yard.agents.put(scripted(), "noted")
    for _ in range(2):
        assert yard.agents.set_metadata("noted", {"owner": "a"}, revision=1).revision == 2
    with pytest.raises(Aborted, match="revision 2"):
        yard.agents.set_metadata("noted", {"owner": "b"}, revision=1)
    assert yard.agents.definition("noted").agent.metadata == {"owner": "a"}


def test_a_folder_can_be_given_as_plain_text(yard):
    def put(*files):
        request = agent_pb2.PutAgentRequest(
            name="typed", folder={"files": [{"path": p, "text": t} for p, t in files]}
        )
        return yard.rpc.call(yard.agents.objects.stub.PutAgent, request)

    assert put(("./agent.toml", 'command = "true"')).version.spec.argv == ["/bin/sh", "-c", "true"]
    for files, problem in (
        ([("sub/agent.toml", "")], "it does hold 'sub/agent.toml'"),
        ([("agent.toml", ""), ("agent.toml", "")], "is taken"),
        ([("/agent.toml", "")], "absolute"),
        ([("agent.toml", "#" * (2 << 20))], "size in bytes"),
        ([], "exactly one"),
    ):
        with pytest.raises(InvalidArgument, match=problem):
            put(*files)


def test_listings_are_paged_and_filtered(yard, deploy):
    stub, made = (
        yard.agents.objects.stub,
        [deploy(agent=f"paged{n}", folder=scripted(), labels={"set": "p"}) for n in range(3)],
    )
    request = agent_service_pb2.ListAgentInstancesRequest(labels={"set": "p"}, page_size=2)
    pages = [
        [each.id for each in page.instances] for page in yard.rpc.pages(stub.ListAgentInstances, request)
    ]
    assert pages == [[made[2].id, made[1].id], [made[0].id]]
    assert [agent.id for agent in yard.agents.list(agent="paged1")] == [made[1].id]
    pages = yard.rpc.pages(stub.ListAgents, agent_pb2.ListAgentsRequest(page_size=1))
    assert [agent for page in pages for agent in page.agents] == yard.agents.definitions()


def test_other_tenants_see_nothing_and_readers_change_nothing(server, yard, deploy):
    agent, other = deploy(name="mine"), server.client(server.token("other")).agents
    folder_id = yard.agents.definition("scripted").version.folder.id
    for attempt in (
        lambda: other.get(agent.id),
        lambda: other.get("mine"),
        lambda: other.definition("scripted"),
        lambda: other.deploy(agent="scripted"),
        lambda: other.deploy(scripted(), sandbox=agent.info.sandbox_id),
        lambda: other.deploy(scripted(), configuration={"peers": {"peers": [{"instance": agent.id}]}}),
        lambda: list(other.objects.download(folder_id)),
    ):
        with pytest.raises(NotFound):
            attempt()
    assert other.list() == other.definitions() == []
    seen = server.client(server.token("default", "ROLE_READ_ONLY")).agents.get("mine")
    for attempt in (seen.url, seen.delete, lambda: seen.send("echo")):
        with pytest.raises(PermissionDenied):
            attempt()


def test_limits_on_objects_and_instances_and_the_sweep(new_server):
    server = new_server(
        {"agents": {"tenant_objects_mib": 2, "max_instances": 1, "object_retention_seconds": 0}}
    )
    agents = server.client().agents
    agents.deploy(scripted())
    with pytest.raises(ResourceExhausted, match="full with 1"):
        agents.deploy(scripted())
    loose = agents.objects.upload(b"a" * (1 << 20))
    with pytest.raises(ResourceExhausted, match="would pass"):
        agents.objects.upload(b"b" * (3 << 20))
    assert not list((server.state_dir / "agents/drafts").iterdir())
    server.restart()
    with pytest.raises(NotFound, match="expired"):
        list(agents.objects.download(loose.id))
    assert b"agent.toml" in b"".join(agents.objects.download(agents.definition("scripted").version.folder.id))
