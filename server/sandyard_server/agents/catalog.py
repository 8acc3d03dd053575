"""Agents' definitions and their immutable versions."""

import asyncio
from collections.abc import Callable

from sqlite_utils import Database

from sandyard.errors import Aborted, InvalidArgument, NotFound, ResourceExhausted
from sandyard.v1 import agent_pb2 as pb
from sandyard_server import checks
from sandyard_server.agents import agent_toml, objects, tables
from sandyard_server.agents.file_sets import FileSets, survey
from sandyard_server.store import Store

MAX_VERSIONS = 100_000
_NEWEST = 1 << 62


class Catalog:
    def __init__(self, store: Store, file_sets: FileSets) -> None:
        self._store = store
        self._file_sets = file_sets

    async def put(self, tenant: str, request: pb.PutAgentRequest) -> pb.PutAgentResponse:
        if request.name:
            checks.name("name", request.name, 64)
        members = self._file_sets.members(tenant, "folder", request.folder)
        folder = await survey(members, agent_toml.FILE_NAME, agent_toml.MAX_SIZE)
        if folder.wanted is None and "Dockerfile" not in folder.paths:
            misnamed = sorted(path for path in folder.paths if agent_toml.FILE_NAME in path.lower())
            hint = f"; it does hold {misnamed[0][:200]!r}" if misnamed else ""
            raise InvalidArgument.at("folder", f"holds no agent.toml or Dockerfile at its top{hint}")
        stated_name, spec = await asyncio.to_thread(agent_toml.read, folder.wanted or b"", folder.paths)
        name = request.name or stated_name or request.default_name
        checks.name("name", name, 64)
        if same := await self._store.read(lambda db: _newest_if_same(db, tenant, name, folder.digest)):
            return same
        version = pb.AgentVersion(agent=name, spec=spec)
        version.folder.CopyFrom(await self._file_sets.keep(tenant, "folder", request.folder))
        version.create_time.GetCurrentTime()
        return await self._store.write(lambda db: _add_version(db, tenant, version, folder.digest))

    async def get(self, tenant: str, name: str, number: int = 0) -> pb.GetAgentResponse:
        checks.name("agent", name, 64)

        def read(db: Database) -> pb.GetAgentResponse:
            agent = _agent(db, tenant, name)
            return pb.GetAgentResponse(
                agent=agent, version=_version(db, tenant, name, number or agent.latest_version)
            )

        return await self._store.read(read)

    async def list_agents(self, tenant: str, request: pb.ListAgentsRequest) -> pb.ListAgentsResponse:
        size, before = (
            checks.page_size(request.page_size),
            checks.page_position(request.page_token) or _NEWEST,
        )

        def read(db: Database) -> tuple[list[pb.Agent], str]:
            query = (
                "SELECT position, body FROM agents WHERE tenant = ? AND position < ? ORDER BY position DESC"
            )
            return tables.page(
                ((at, pb.Agent.FromString(body)) for at, body in db.execute(query, [tenant, before])), size
            )

        agents, token = await self._store.read(read)
        return pb.ListAgentsResponse(agents=agents, next_page_token=token)

    async def list_versions(
        self, tenant: str, request: pb.ListAgentVersionsRequest
    ) -> pb.ListAgentVersionsResponse:
        checks.name("agent", request.agent, 64)
        size, before = (
            checks.page_size(request.page_size),
            checks.page_position(request.page_token) or _NEWEST,
        )

        def read(db: Database) -> tuple[list[pb.AgentVersion], str]:
            _agent(db, tenant, request.agent)
            rows = db.execute(
                "SELECT version, body FROM agent_versions WHERE tenant = ? AND agent = ? AND version < ? "
                "ORDER BY version DESC",
                [tenant, request.agent, before],
            )
            return tables.page(((number, pb.AgentVersion.FromString(body)) for number, body in rows), size)

        versions, token = await self._store.read(read)
        return pb.ListAgentVersionsResponse(versions=versions, next_page_token=token)

    async def update(self, tenant: str, request: pb.UpdateAgentRequest) -> pb.Agent:
        checks.name("agent", request.agent, 64)
        checks.labels("metadata", request.metadata)

        def swap(db: Database) -> pb.Agent:
            agent = _agent(db, tenant, request.agent)
            if agent.revision == request.revision + 1 and agent.metadata == request.metadata:
                return agent
            if agent.revision != request.revision:
                raise Aborted(
                    f"the agent is at revision {agent.revision}, not {request.revision}; read it again"
                )
            agent.metadata.clear()
            agent.metadata.update(request.metadata)
            agent.revision += 1
            _save_agent(db, tenant, agent)
            return agent

        return await self._store.write(swap)

    async def note(
        self, tenant: str, name: str, number: int, change: Callable[[pb.AgentVersion], object]
    ) -> None:
        """Records what was made from a version."""

        def write(db: Database) -> None:
            change(version := _version(db, tenant, name, number))
            query = "UPDATE agent_versions SET body = ? WHERE tenant = ? AND agent = ? AND version = ?"
            db.execute(query, [version.SerializeToString(), tenant, name, number])

        await self._store.write(write)

    async def delete(self, tenant: str, name: str, number: int) -> list[pb.AgentVersion]:
        """Deletes one version, or with zero all, and returns them. An agent goes with its last version."""

        def write(db: Database) -> list[pb.AgentVersion]:
            query = """DELETE FROM agent_versions WHERE tenant = ? AND agent = ? AND ? IN (0, version)
                RETURNING body"""
            gone = [
                pb.AgentVersion.FromString(body)
                for (body,) in db.execute(query, [tenant, name, number]).fetchall()
            ]
            for version in gone:
                objects.hold(db, tenant, _holder(version), ())
            query = "SELECT max(version) FROM agent_versions WHERE tenant = ? AND agent = ?"
            if newest := db.execute(query, [tenant, name]).fetchone()[0]:
                agent = _agent(db, tenant, name)
                agent.latest_version = newest
                _save_agent(db, tenant, agent)
            else:
                db.execute("DELETE FROM agents WHERE tenant = ? AND name = ?", [tenant, name])
            return gone

        return await self._store.write(write)


def _holder(version: pb.AgentVersion) -> str:
    return f"{version.agent}@{version.version}"


def _agent(db: Database, tenant: str, name: str) -> pb.Agent:
    row = db.execute("SELECT body FROM agents WHERE tenant = ? AND name = ?", [tenant, name]).fetchone()
    if row is None:
        raise NotFound(f"there is no agent {name}")
    return pb.Agent.FromString(row[0])


def _version(db: Database, tenant: str, name: str, number: int) -> pb.AgentVersion:
    query = "SELECT body FROM agent_versions WHERE tenant = ? AND agent = ? AND version = ?"
    if (row := db.execute(query, [tenant, name, number]).fetchone()) is None:
        raise NotFound(f"agent {name} has no version {number}")
    return pb.AgentVersion.FromString(row[0])


def _save_agent(db: Database, tenant: str, agent: pb.Agent) -> None:
    query = "UPDATE agents SET body = ? WHERE tenant = ? AND name = ?"
    db.execute(query, [agent.SerializeToString(), tenant, agent.name])


def _newest_if_same(db: Database, tenant: str, name: str, digest: str) -> pb.PutAgentResponse | None:
    query = (
        "SELECT digest, body FROM agent_versions WHERE tenant = ? AND agent = ? ORDER BY version DESC LIMIT 1"
    )
    row = db.execute(query, [tenant, name]).fetchone()
    if row is None or row[0] != digest:
        return None
    return pb.PutAgentResponse(agent=_agent(db, tenant, name), version=pb.AgentVersion.FromString(row[1]))


def _add_version(db: Database, tenant: str, version: pb.AgentVersion, digest: str) -> pb.PutAgentResponse:
    if same := _newest_if_same(db, tenant, version.agent, digest):
        return same
    if (
        db.execute("SELECT count(*) FROM agent_versions WHERE tenant = ?", [tenant]).fetchone()[0]
        >= MAX_VERSIONS
    ):
        raise ResourceExhausted(f"the tenant has {MAX_VERSIONS:,} agent versions; delete some")
    fresh = pb.Agent(name=version.agent, revision=1, create_time=version.create_time)
    [(version.version,)] = db.execute(
        "INSERT INTO agents (tenant, name, versions_made, body) VALUES (?, ?, 1, ?) "
        "ON CONFLICT (tenant, name) DO UPDATE SET versions_made = versions_made + 1 RETURNING versions_made",
        [tenant, version.agent, fresh.SerializeToString()],
    ).fetchall()
    agent = _agent(db, tenant, version.agent)
    agent.latest_version = version.version
    _save_agent(db, tenant, agent)
    row = [tenant, version.agent, version.version, digest, version.SerializeToString()]
    db.execute("INSERT INTO agent_versions VALUES (?, ?, ?, ?, ?)", row)
    objects.hold(db, tenant, _holder(version), [version.folder.id])
    return pb.PutAgentResponse(agent=agent, version=version, created=True)
