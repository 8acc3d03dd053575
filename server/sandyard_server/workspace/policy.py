"""Path policies. The guest enforces them, on the paths that its kernel has resolved."""

from collections.abc import Iterable

from sandyard.errors import InvalidArgument
from sandyard.v1.provider_pb2 import CAPABILITY_PATH_POLICY, Capability
from sandyard.v1.sandbox_pb2 import SandboxSpec
from sandyard.v1.sandbox_service_pb2 import CreateSandboxRequest
from sandyard_server import checks
from sandyard_server.caller import Caller
from sandyard_server.providers.connection import Grant
from sandyard_server.providers.provider import WORKSPACE
from sandyard_server.sandboxes.features import Feature
from sandyard_server.workspace import names


class PathPolicies(Feature):
    async def admit(self, caller: Caller, request: CreateSandboxRequest) -> None:
        listed, seen = request.spec.path_policy.grants, set()
        checks.count("spec.path_policy.grants", listed, 64)
        for index, grant in enumerate(listed):
            field = f"spec.path_policy.grants[{index}].path"
            grant.path = names.absolute(field, grant.path)
            if grant.path in seen:
                raise InvalidArgument.at(field, "is granted twice")
            seen.add(grant.path)

    def needs(self, request: CreateSandboxRequest) -> Iterable[Capability.ValueType]:
        return [CAPABILITY_PATH_POLICY] if request.spec.HasField("path_policy") else []


def grants(spec: SandboxSpec) -> list[Grant] | None:
    if not spec.HasField("path_policy"):
        return None
    writable = {WORKSPACE: True} | {grant.path: grant.writable for grant in spec.path_policy.grants}
    return [Grant(path.encode(), allowed) for path, allowed in writable.items()]
