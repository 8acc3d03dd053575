"""A server that is not root, whose sandboxes' files belong to ids that it cannot act as."""

from local.hosts import start_host
from sandyard_conformance.probes import shell


def test_manifests_and_named_workspaces_work_with_subordinate_ids():
    with start_host("subordinate") as host:
        manifest = {"users": ["agent"], "entries": {"own/file": {"text": "kept", "owner": "agent"}}}
        with host.yard.create(workspace="w", manifest=manifest) as box:
            assert shell(box, "chmod 700 own; cat own/file", user="agent") == "kept"
        assert len(list(host.server.state_dir.glob("workspace/named/*"))) == 1
        host.yard.workspaces.delete("w")
        assert list(host.server.state_dir.glob("workspace/named/*")) == []
