"""Checks a configuration, and applies it to an agent while keeping a record of what the agent has."""

import hashlib
import re
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from typing import TypeVar
from urllib.parse import urlsplit

from google.protobuf.struct_pb2 import Struct

from sandyard.errors import AlreadyExists, InvalidArgument
from sandyard.v1.agent_extension_pb2 import AgentConfiguration
from sandyard.v1.agent_pb2 import AgentConfigurationSummary
from sandyard.v1.file_pb2 import FILE_TYPE_FILE, FileInfo
from sandyard_server import checks
from sandyard_server.agents.a2a import json_values
from sandyard_server.agents.a2a.json_values import Json, from_struct
from sandyard_server.agents.extensions.operations import Extensions
from sandyard_server.agents.extensions.staging import Area, new_area_id, temporary_area
from sandyard_server.agents.file_sets import FileSets, is_file, survey
from sandyard_server.providers.connection import TreeEntry
from sandyard_server.workspace.tar import TreeLimits, pack

Named = TypeVar("Named", AgentConfiguration.McpServer, AgentConfiguration.Skill, Struct)

MAX_SIZE = 3 << 20
_BUNDLE_LIMITS = TreeLimits(max_bytes=1 << 30, max_entries=4000)
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]{1,256}")


def check(wanted: AgentConfiguration) -> None:
    """Checks what needs no agent, and gives each trigger an id, so that a repeat adds nothing."""
    checks.between("configuration (its size in bytes)", wanted.ByteSize(), 0, MAX_SIZE)
    from_struct("configuration.config", wanted.config)
    for field, items, limit in (
        ("mcp_servers", wanted.mcp_servers, 64),
        ("skills", wanted.skills, 256),
        ("peers.peers", wanted.peers.peers, 64),
        ("triggers", wanted.triggers, 256),
        ("changelog.roots", wanted.changelog.roots, 64),
    ):
        checks.count(f"configuration.{field}", items, limit)
    for index, server in enumerate(wanted.mcp_servers):
        _check_server(f"configuration.mcp_servers[{index}]", server)
    for index, skill in enumerate(wanted.skills):
        field = f"configuration.skills[{index}]"
        checks.name(f"{field}.name", skill.name)
        checks.text(f"{field}.description", skill.description, 4096)
        if not skill.description or not (skill.text or skill.HasField("bundle")):
            raise InvalidArgument.at(field, "needs a `description`, and `text` or `bundle`")
    for index, trigger in enumerate(wanted.triggers):
        encoded = json_values.encode(from_struct(f"configuration.triggers[{index}]", trigger))
        if "id" not in trigger.fields:
            trigger["id"] = f"trigger-{hashlib.sha256(encoded).hexdigest()[:12]}"
    for index, root in enumerate(wanted.changelog.roots):
        checks.text(f"configuration.changelog.roots[{index}]", root, checks.MAX_PATH)
    for kind, named in (
        ("MCP server", wanted.mcp_servers),
        ("skill", wanted.skills),
        ("trigger", wanted.triggers),
    ):
        if len({_name(item) for item in named}) < len(named):
            raise InvalidArgument.at("configuration", f"names one {kind} twice")


def _check_server(field: str, server: AgentConfiguration.McpServer) -> None:
    checks.name(f"{field}.name", server.name)
    checks.text(f"{field}.url", server.url, 4096)
    try:
        url = urlsplit(server.url)
    except ValueError:
        url = urlsplit("")
    if url.scheme not in ("http", "https") or not url.hostname:
        raise InvalidArgument.at(f"{field}.url", "must be an http or https address")
    checks.count(f"{field}.headers", server.headers, 64)
    for key, value in server.headers.items():
        checks.text(f"{field}.headers", value, 16 << 10)
        if not _HEADER_NAME.fullmatch(key) or "\r" in value or "\n" in value:
            raise InvalidArgument.at(
                f"{field}.headers", "holds a line break, or a name that HTTP does not allow"
            )


async def keep_bundles(file_sets: FileSets, tenant: str, wanted: AgentConfiguration) -> None:
    """Checks each skill's bundle, and replaces it with a stored object."""
    for index, skill in enumerate(wanted.skills):
        if skill.HasField("bundle"):
            field = f"configuration.skills[{index}].bundle"
            found = await survey(
                _plain_files(field, file_sets.members(tenant, field, skill.bundle, _BUNDLE_LIMITS))
            )
            checks.between(f"{field} (its number of files)", found.files, 0, 1000)
            if "SKILL.md" not in found.paths:
                raise InvalidArgument.at(field, "holds no SKILL.md at its top")
            members = _plain_files(field, file_sets.members(tenant, field, skill.bundle))
            stored = await file_sets.objects.put(tenant, pack(members))
            skill.bundle.Clear()
            skill.bundle.object_id = stored.id


async def _plain_files(
    field: str, members: AsyncGenerator[TreeEntry | bytes, None]
) -> AsyncGenerator[TreeEntry | bytes, None]:
    """Drops times, modes and owners, which a bundle does not carry, so that equal bundles are equal."""
    async with aclosing(members):
        async for member in members:
            if not isinstance(member, TreeEntry):
                yield member
            elif is_file(member):
                yield TreeEntry(member.path, FileInfo(type=FILE_TYPE_FILE, size=member.info.size, mode=0o644))
            elif member.hard_link or member.info.link_target:
                raise InvalidArgument.at(
                    field, f"holds the link {member.path.decode(errors='replace')[:200]!r}"
                )


def summary(stored: AgentConfiguration) -> AgentConfigurationSummary:
    return AgentConfigurationSummary(
        config_keys=sorted(stored.config.fields),
        mcp_servers=[server.name for server in stored.mcp_servers],
        skills=[skill.name for skill in stored.skills],
        peers=[peer.name for peer in stored.peers.peers],
        triggers=len(stored.triggers),
        changelog=stored.HasField("changelog"),
    )


def _name(item: AgentConfiguration.McpServer | AgentConfiguration.Skill | Struct) -> str:
    return item.fields["id"].string_value if isinstance(item, Struct) else item.name


def _new(kind: str, wanted: Sequence[Named], have: Sequence[Named]) -> list[Named]:
    known = {_name(item): item for item in have}
    for item in wanted:
        if known.get(_name(item), item) != item:
            raise AlreadyExists(
                f"the agent has another {kind} named {_name(item)[:128]}; use `replace` to change it"
            )
    return [item for item in wanted if _name(item) not in known]


class Configurator:
    """`applied` grows as the agent accepts each item, so after a failure it is still the truth."""

    def __init__(
        self, extensions: Extensions, file_sets: FileSets, tenant: str, applied: AgentConfiguration
    ) -> None:
        self._extensions = extensions
        self._file_sets = file_sets
        self._tenant = tenant
        self.applied = applied
        #: Set when the changelog is turned on.
        self.changelog_area = ""

    def dropped_keys(self, wanted: AgentConfiguration) -> list[str]:
        if not wanted.config.fields:
            return []
        allowed = set[str]().union(
            *(keys for _, keys in self._extensions.find("agent-config", "set").forms())
        )
        return sorted(key for key in wanted.config.fields if allowed and key not in allowed)

    def check(self, wanted: AgentConfiguration) -> None:
        """Refuses what the card does not advertise, or what clashes with what the agent has."""
        find = self._extensions.find
        self.dropped_keys(wanted)
        for server in _new("MCP server", wanted.mcp_servers, self.applied.mcp_servers):
            find("mcp-config", "add").check(self._server_body(server))
        for skill in _new("skill", wanted.skills, self.applied.skills):
            find("skill-config", "add").check(
                ["name", "description", "skill_md" if skill.text else "skill_bundle"]
            )
            if not skill.text:
                self._extensions.params("staging")
        if wanted.HasField("peers"):
            find("peer-agents", "set")
        if _new("trigger", wanted.triggers, self.applied.triggers):
            find("triggers", "register")
        if wanted.HasField("changelog"):
            find("snapshot", "enable-changelog")
            self._extensions.params("staging")
            if self.applied.HasField("changelog") and self.applied.changelog != wanted.changelog:
                raise AlreadyExists(
                    "the agent's changelog is on for other roots; use `replace` to change them"
                )
        checks.between(
            "configuration (with what is stored)",
            self.applied.ByteSize() + wanted.ByteSize(),
            0,
            4 * MAX_SIZE,
        )

    async def apply(self, wanted: AgentConfiguration, peers: list[Json], *, replay: bool = False) -> None:
        """`peers` is how the agent should see `wanted.peers`."""
        self.check(wanted)
        call, dropped = self._extensions.call, self.dropped_keys(wanted)
        if config := {
            key: value for key, value in from_struct("config", wanted.config).items() if key not in dropped
        }:
            await call("agent-config", "set", config)
            for key in config:
                self.applied.config.fields[key].CopyFrom(wanted.config.fields[key])
        for server in _new("MCP server", wanted.mcp_servers, self.applied.mcp_servers):
            with _may_exist(replay):
                await call("mcp-config", "add", self._server_body(server))
            self.applied.mcp_servers.append(server)
        for skill in _new("skill", wanted.skills, self.applied.skills):
            with _may_exist(replay):
                await self._add_skill(skill)
            self.applied.skills.append(skill)
        if wanted.HasField("peers"):
            await call("peer-agents", "set", {"peers": peers})
            self.applied.peers.CopyFrom(wanted.peers)
        if triggers := _new("trigger", wanted.triggers, self.applied.triggers):
            await call(
                "triggers", "register", {"triggers": [from_struct("triggers", each) for each in triggers]}
            )
            self.applied.triggers.extend(triggers)
        if wanted.HasField("changelog") and not self.applied.HasField("changelog"):
            area_id, roots = (
                new_area_id(),
                {"roots": list(wanted.changelog.roots)} if wanted.changelog.roots else {},
            )
            namespace = Area(self._extensions, area_id).invite_changelog()
            await call("snapshot", "enable-changelog", {"write_namespace": namespace, **roots})
            self.applied.changelog.CopyFrom(wanted.changelog)
            self.applied.changelog.SetInParent()
            self.changelog_area = area_id

    def _server_body(self, server: AgentConfiguration.McpServer) -> Json:
        body: Json = {"url": server.url} | ({"headers": dict(server.headers)} if server.headers else {})
        # Older agents name servers themselves.
        takes_name = self._extensions.find("mcp-config", "add").takes([*body, "name"])
        return body | ({"name": server.name} if takes_name else {})

    async def _add_skill(self, skill: AgentConfiguration.Skill) -> None:
        body: Json = {"name": skill.name, "description": skill.description}
        if skill.text:
            await self._extensions.call("skill-config", "add", body | {"skill_md": skill.text})
            return
        members = _plain_files("bundle", self._file_sets.members(self._tenant, "bundle", skill.bundle))
        files: dict[str, Json] = {}
        async with temporary_area(self._extensions) as area, aclosing(members):
            async for entry in members:
                assert isinstance(entry, TreeEntry)
                grant = await area.offer(new_area_id(), _content(members, entry.info.size), entry.info.size)
                files[entry.path.decode(errors="replace")] = grant
            bundle = {
                "max_total_bytes": sum(grant["max_bytes"] for grant in files.values()),
                "files": [{"path": path, "object": grant} for path, grant in files.items()],
            }
            await self._extensions.call("skill-config", "add", body | {"skill_bundle": bundle})


async def _content(
    members: AsyncGenerator[TreeEntry | bytes, None], size: int
) -> AsyncGenerator[bytes, None]:
    while size:
        piece = await anext(members)
        assert isinstance(piece, bytes)
        size -= len(piece)
        yield piece


@contextmanager
def _may_exist(replay: bool) -> Iterator[None]:
    """An agent that keeps its own settings on disk already has what is replayed."""
    try:
        yield
    except AlreadyExists:
        if not replay:
            raise
