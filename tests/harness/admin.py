"""AdminService through its generated stub."""

from sandyard.v1 import admin_service_pb2, admin_service_pb2_grpc


def admin(yard, method, **fields):
    stub = yard.rpc.stub(admin_service_pb2_grpc.AdminServiceStub)
    return yard.rpc.call(getattr(stub, method), getattr(admin_service_pb2, f"{method}Request")(**fields))
