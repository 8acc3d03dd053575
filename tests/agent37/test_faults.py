"""What the provider does when the vendor misbehaves."""

import random

import pytest

import sandyard
from harness.agent37 import KEY, error
from sandyard.v1.sandbox_service_pb2 import CreateSandboxRequest
from sandyard_conformance.probes import plain_stub, shell

pytestmark = pytest.mark.targets("agent37")
CREATE, EXEC = "POST /v1/instances", "POST /v1/instances/I/exec"


@pytest.fixture
def vendor(target, server):
    target.vendor.reset()
    yield target.vendor
    target.vendor.reset()
    assert KEY not in server.log


@pytest.mark.parametrize("reply", [None, (201, b"<html>")], ids=["cut", "malformed"])
def test_a_create_whose_reply_is_lost_is_found_and_not_repeated(vendor, create, reply):
    vendor.fail(CREATE, reply, act=True)
    instance = vendor.instances[create().info.provider_ref]
    assert vendor.calls.count(CREATE) == 1
    assert (instance["network"], instance["public_ports"]) == ("deny-all", [])


def test_a_create_that_the_vendor_turned_away_is_retried(vendor, create):
    vendor.fail(CREATE, error(503, "no_capacity"), times=2)
    assert create().state == "running" and vendor.calls.count(CREATE) == 3


def test_the_key_is_masked_when_the_vendor_echoes_it(vendor, server):
    vendor.fail(CREATE, error(401, "invalid_api_key", f"{KEY} is wrong"))
    with plain_stub(server) as stub:
        assert "invalid_api_key: *** is wrong" in stub.CreateSandbox.future(CreateSandboxRequest()).details()


def test_an_api_that_ignores_the_network_policy_is_refused(vendor, create):
    vendor.knows_network, before = False, set(vendor.instances)
    with pytest.raises(sandyard.Unsupported, match="deny-all"):
        create()
    assert set(vendor.instances) <= before


def test_the_vendors_limits_on_env_are_checked_before_sending(vendor, create):
    for env in ({"lower": "x"}, {"A": "x" * 4097}, {f"V{n}": "" for n in range(65)}):
        with pytest.raises(sandyard.Unsupported, match="Agent37 takes"):
            create(env=env)
    assert CREATE not in vendor.calls


def test_a_command_whose_call_fails_runs_once_and_a_missing_exit_code_is_lost(vendor, box):
    vendor.fail(EXEC, error(502, "provisioning_failed"), act=True)
    assert shell(box, "echo x >>once; cat once") == "x\n"
    vendor.fail(EXEC, (200, {"stdout": "", "stderr": ""}), act=True)
    assert box.exec("true").info.WhichOneof("outcome") == "lost"
    with pytest.raises(sandyard.Unsupported, match="process_timeout"):
        box.exec("true", timeout=5)


@pytest.mark.parametrize("has_file_api", [True, False])
def test_files_move_through_the_file_api_or_a_bounded_exec(vendor, box, has_file_api):
    vendor.has_file_api, data = has_file_api, random.Random(1).randbytes(800_000)
    box.write_file("big", data)
    assert box.read_file("big") == data
    assert ("PUT /v1/files/content" in vendor.calls) == has_file_api
    if not has_file_api:
        with pytest.raises(sandyard.ResourceExhausted, match="exec carries at most"):
            box.write_file("big", bytes(9 << 20))
        assert box.stat("big").size == len(data)


def test_an_instance_of_another_owner_is_never_changed(vendor, box):
    metadata = {"sandyard.owner": "another/agent37", "sandyard.sandbox": box.id}
    _, foreign = vendor.create({"metadata": metadata})
    box.delete()
    assert vendor.instances[foreign["id"]]["status"] == "running"
    assert box.info.provider_ref not in vendor.instances
    vendor.destroy(foreign["id"])
