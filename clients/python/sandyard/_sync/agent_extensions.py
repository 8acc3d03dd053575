# Generated from ../_async/agent_extensions.py by `make generate`. Do not edit.
"""The AgentEnv extensions of one instance, and the calls that put things into its sandbox."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from sandyard._agent_files import Files
from sandyard._agent_messages import plain, struct
from sandyard._fields import build, several
from sandyard._sync.agent_objects import AgentObjects
from sandyard.v1 import agent_extension_pb2 as pb
from sandyard.v1.agent_pb2 import AgentInstance, AgentObject


class AgentExtensions:
    def __init__(self, objects: AgentObjects, info: AgentInstance) -> None:
        #: The record, as of the last call that returned it.
        self.info = info
        self._objects = objects
        self._rpc = objects.rpc
        self._stub = objects.stub

    @property
    def id(self) -> str:
        return self.info.id

    def configure(
        self, configuration: pb.AgentConfiguration | Mapping[str, Any], *, replace: bool = False
    ) -> list[str]:
        """Applies and stores a configuration. Returns the keys of its `config` that the agent lacks."""
        if not isinstance(configuration, pb.AgentConfiguration):
            configuration = build(pb.AgentConfiguration, **configuration)
        request = pb.ConfigureAgentRequest(instance=self.id, configuration=configuration, replace=replace)
        reply = self._rpc.call(self._stub.ConfigureAgent, request)
        self.info = reply.instance
        return list(reply.dropped_config_keys)

    def set_config(self, **config: Any) -> list[str]:
        """Returns the keys that the agent does not support."""
        return self.configure({"config": struct("config", config)})

    def add_mcp_server(self, name: str, url: str, headers: Mapping[str, str] | None = None) -> None:
        self.configure(
            {"mcp_servers": [build(pb.AgentConfiguration.McpServer, name=name, url=url, headers=headers)]}
        )

    def add_skill(
        self, name: str, description: str, *, text: str | None = None, bundle: Files | None = None
    ) -> None:
        """Gives the text of its SKILL.md, or a folder that holds one."""
        files = None if bundle is None else self._objects.file_set(bundle)
        skill = build(
            pb.AgentConfiguration.Skill, name=name, description=description, text=text, bundle=files
        )
        self.configure({"skills": [skill]})

    def set_peers(self, peers: Iterable[str] | Mapping[str, str]) -> None:
        """Takes instances' ids or names, or a map from what the agent should call each to its id."""
        pairs = (
            peers.items() if isinstance(peers, Mapping) else [("", instance) for instance in several(peers)]
        )
        listed = [build(pb.AgentConfiguration.Peer, name=name, instance=instance) for name, instance in pairs]
        self.configure({"peers": pb.AgentConfiguration.Peers(peers=listed)})

    def add_triggers(self, *triggers: Mapping[str, Any]) -> None:
        self.configure({"triggers": [struct("triggers", trigger) for trigger in triggers]})

    def decide_triggers(
        self,
        turn: int,
        solver_message: str = "",
        *,
        context_id: str = "",
        env_triggers: Mapping[str, Any] | None = None,
    ) -> Any:
        request = build(
            pb.DecideAgentTriggersRequest,
            instance=self.id,
            turn=turn,
            solver_message=solver_message,
            context_id=context_id,
            env_triggers=struct("env_triggers", env_triggers),
        )
        return plain((self._rpc.call(self._stub.DecideAgentTriggers, request, repeatable=False)).decision)

    def trajectory(
        self,
        task_id: str | None = None,
        *,
        context_id: str | None = None,
        after: int | None = None,
        limit: int = 0,
    ) -> Any:
        """What the agent did, in its own format. With `after`, a page of its events."""
        fields = {"task_id": task_id, "context_id": context_id, "after": after, "limit": limit}
        request = build(pb.GetAgentTrajectoryRequest, instance=self.id, **fields)
        return json.loads((self._rpc.call(self._stub.GetAgentTrajectory, request)).json)

    def store_trajectory(self, task_id: str | None = None, *, context_id: str | None = None) -> AgentObject:
        """Keeps a trajectory of any size on the server, for `agents.objects.download`."""
        request = build(
            pb.GetAgentTrajectoryRequest,
            instance=self.id,
            task_id=task_id,
            context_id=context_id,
            as_object=True,
        )
        return (self._rpc.call(self._stub.GetAgentTrajectory, request)).object

    def save_state(self, context_id: str, *, workspace: bool = False) -> pb.AgentSavedState:
        request = build(
            pb.SaveAgentStateRequest, instance=self.id, context_id=context_id, workspace=workspace
        )
        return (self._rpc.call(self._stub.SaveAgentState, request)).state

    def load_state(self, state: pb.AgentSavedState, *, context_id: str = "") -> str:
        """Returns the context id under which the conversation goes on."""
        request = build(pb.LoadAgentStateRequest, instance=self.id, state=state, context_id=context_id)
        return (self._rpc.call(self._stub.LoadAgentState, request, repeatable=False)).context_id

    def enable_changelog(self, roots: Iterable[str] | None = None) -> None:
        self.configure({"changelog": build(pb.AgentConfiguration.Changelog, roots=several(roots))})

    def collect_changelog(self) -> list[pb.AgentIncrement]:
        request = pb.CollectAgentChangelogRequest(instance=self.id)
        return list((self._rpc.call(self._stub.CollectAgentChangelog, request)).increments)

    def apply_changelog(
        self,
        increments: Iterable[pb.AgentIncrement],
        *,
        resume_conversation: bool = False,
        context_id: str = "",
    ) -> pb.ApplyAgentChangelogResponse:
        request = build(
            pb.ApplyAgentChangelogRequest,
            instance=self.id,
            increments=increments,
            resume_conversation=resume_conversation,
            context_id=context_id,
        )
        return self._rpc.call(self._stub.ApplyAgentChangelog, request, repeatable=False)

    def call_extension(self, extension: str, operation: str, body: Mapping[str, Any] | None = None) -> Any:
        """Calls any operation that the card advertises. Nothing is stored."""
        fields = {"extension": extension, "operation": operation, "body": struct("body", body)}
        request = build(pb.CallAgentExtensionRequest, instance=self.id, **fields)
        return plain((self._rpc.call(self._stub.CallAgentExtension, request, repeatable=False)).result)

    def install_tool(
        self, name: str, files: Files, *, entry_point: str = "", env: Mapping[str, str] | None = None
    ) -> str:
        """Installs under /opt/cli/NAME, and returns the entry point's path."""
        fields = {
            "name": name,
            "files": self._objects.file_set(files),
            "entry_point": entry_point,
            "env": env,
        }
        request = build(pb.InstallAgentToolRequest, instance=self.id, **fields)
        return (self._rpc.call(self._stub.InstallAgentTool, request)).path

    def load_files(self, path: str, files: Files) -> pb.LoadAgentFilesResponse:
        request = build(
            pb.LoadAgentFilesRequest, instance=self.id, path=path, files=self._objects.file_set(files)
        )
        return self._rpc.call(self._stub.LoadAgentFiles, request)

    def validate(self, *, allow_changes: bool = False) -> pb.ValidateAgentResponse:
        request = pb.ValidateAgentRequest(instance=self.id, allow_changes=allow_changes)
        return self._rpc.call(self._stub.ValidateAgent, request)
