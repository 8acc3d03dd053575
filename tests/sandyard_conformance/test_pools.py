"""Warm pools."""

from sandyard.v1.admin_service_pb2 import ListPoolsRequest, SetPoolRequest
from sandyard.v1.admin_service_pb2_grpc import AdminServiceStub
from sandyard_conformance import wait_until
from sandyard_conformance.probes import shell


def test_a_create_takes_an_unused_warm_sandbox_and_the_pool_refills(target, new_server, create):
    options = target.create_options
    profile = {
        "provider": target.provider,
        "image": options.get("image"),
        "network": {"mode": options.get("network")},
    }
    server = new_server({"profiles": {"warm": profile}})
    yard = server.client()
    stub = yard.rpc.stub(AdminServiceStub)

    def wait_for_pool():
        wait_until(lambda: yard.rpc.call(stub.ListPools, ListPoolsRequest()).pools[0].ready == 1, 120)

    def was_warm(box):
        return next(box.logs()).time.ToNanoseconds() < box.info.create_time.ToNanoseconds()

    yard.rpc.call(stub.SetPool, SetPoolRequest(profile="warm", size=1))
    wait_for_pool()
    assert yard.list() == []
    assert not was_warm(create(on=yard, profile="warm", cwd="/tmp"))

    for number in range(2):
        wait_for_pool()
        box = create(
            on=yard, profile="warm", name=f"taken-{number}", labels={"n": str(number)}, env={"A": "late"}
        )
        assert was_warm(box)
        assert shell(box, "test ! -e used && touch used && echo $A") == "late\n"
        assert [found.id for found in yard.list({"n": str(number)})] == [yard.get(f"taken-{number}").id]
