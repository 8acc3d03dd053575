# Generated from ../_async/agents.py by `make generate`. Do not edit.
"""Agents' definitions and deploys: `client.agents`."""

import builtins
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any, Unpack

from sandyard._agent_files import Files, default_name
from sandyard._fields import Seconds, build, duration, new_id
from sandyard._spec import SandboxOptions, make_spec
from sandyard._sync.agent import Agent
from sandyard._sync.agent_objects import AgentObjects
from sandyard._sync.transport import Transport
from sandyard.errors import InvalidArgument, Unavailable
from sandyard.v1 import agent_pb2
from sandyard.v1 import agent_service_pb2 as service
from sandyard.v1.agent_extension_pb2 import AgentConfiguration


class Agents:
    def __init__(self, rpc: Transport) -> None:
        self.objects = AgentObjects(rpc)
        self._rpc = rpc
        self._stub = self.objects.stub

    def deploy(
        self,
        folder: Files | None = None,
        *,
        agent: str | None = None,
        version: int = 0,
        sandbox: str | None = None,
        install_from: str | None = None,
        container: str | None = None,
        ready_timeout: Seconds | None = None,
        configuration: AgentConfiguration | Mapping[str, Any] | None = None,
        request_id: str | None = None,
        on_progress: Callable[[str | bytes], None] | None = None,
        **options: Unpack[SandboxOptions],
    ) -> Agent:
        """Deploys a folder, or an `agent` that was put before, and returns once its card answers.

        `name`, `labels`, `env`, `ttl` and `idle_timeout` belong to the instance; the other options shape
        its sandbox. `sandbox` borrows one. `install_from` names an instance whose card declares how to
        install it there. `on_progress` gets each step as text, and set-up output as bytes.
        """
        if not (folder is not None or install_from or agent) or (install_from and folder is not None):
            raise InvalidArgument.at("folder", "give one of `folder`, `agent` and `install_from`")
        own = {key: options.pop(key, None) for key in ("name", "labels", "env")}  # type: ignore[misc]
        request = build(
            service.DeployAgentRequest,
            **own,
            ttl=duration(options.pop("ttl", None), "ttl"),
            idle_timeout=duration(options.pop("idle_timeout", None), "idle_timeout"),
            ready_timeout=duration(ready_timeout, "ready_timeout"),
            spec=make_spec(options),
            version=version,
            sandbox=sandbox,
            configuration=configuration,
            request_id=request_id or new_id(),
        )
        if folder is not None:
            request.put.CopyFrom(self._put_request(folder, agent))
        elif install_from:
            request.install.instance, request.install.container = install_from, container or ""
        else:
            request.agent = agent or ""
        with closing(self._rpc.stream(self._stub.DeployAgent, request)) as replies:
            for reply in replies:
                if reply.HasField("instance"):
                    return Agent(self.objects, reply.instance, owned=True)
                if on_progress and not reply.HasField("heartbeat"):
                    on_progress(reply.progress or reply.output)
        raise Unavailable("the deploy ended without an instance")

    def get(self, instance: str) -> Agent:
        """An instance, by id or name."""
        request = build(service.GetAgentInstanceRequest, instance=instance)
        return Agent(self.objects, (self._rpc.call(self._stub.GetAgentInstance, request)).instance)

    def list(self, *, agent: str | None = None, labels: Mapping[str, str] | None = None) -> list[Agent]:
        """The instances, newest first."""
        request = build(service.ListAgentInstancesRequest, agent=agent, labels=labels)
        pages = self._rpc.pages(self._stub.ListAgentInstances, request)
        return [Agent(self.objects, instance) for page in pages for instance in page.instances]

    def put(self, folder: Files, name: str | None = None) -> agent_pb2.AgentVersion:
        """Stores a folder as an agent's newest version, unless it already is."""
        return (self._rpc.call(self._stub.PutAgent, self._put_request(folder, name))).version

    def definition(self, name: str, version: int = 0) -> agent_pb2.GetAgentResponse:
        request = build(agent_pb2.GetAgentRequest, agent=name, version=version)
        return self._rpc.call(self._stub.GetAgent, request)

    def definitions(self) -> builtins.list[agent_pb2.Agent]:
        pages = self._rpc.pages(self._stub.ListAgents, agent_pb2.ListAgentsRequest())
        return [agent for page in pages for agent in page.agents]

    def versions(self, name: str) -> builtins.list[agent_pb2.AgentVersion]:
        pages = self._rpc.pages(
            self._stub.ListAgentVersions, build(agent_pb2.ListAgentVersionsRequest, agent=name)
        )
        return [version for page in pages for version in page.versions]

    def set_metadata(self, name: str, metadata: Mapping[str, str], *, revision: int) -> agent_pb2.Agent:
        """Raises Aborted if the agent has changed since `revision`."""
        request = build(agent_pb2.UpdateAgentRequest, agent=name, metadata=metadata, revision=revision)
        return (self._rpc.call(self._stub.UpdateAgent, request)).agent

    def delete_definition(self, name: str, version: int = 0, *, missing_ok: bool = False) -> None:
        """Deletes one version, or all of them."""
        request = build(agent_pb2.DeleteAgentRequest, agent=name, version=version, allow_missing=missing_ok)
        self._rpc.call(self._stub.DeleteAgent, request, repeatable=missing_ok)

    def _put_request(self, folder: Files, name: str | None) -> agent_pb2.PutAgentRequest:
        files = self.objects.file_set(folder)
        return build(agent_pb2.PutAgentRequest, name=name, folder=files, default_name=default_name(folder))
