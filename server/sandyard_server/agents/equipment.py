"""Puts tools and files into a deployed agent's sandbox."""

import contextlib
import posixpath
import re
import secrets
import shlex

from sandyard.errors import InvalidArgument, NotFound, SandyardError
from sandyard.v1 import agent_extension_pb2 as pb
from sandyard_server import checks
from sandyard_server.agents.file_sets import FileSets, once, survey, write_in_parallel
from sandyard_server.providers.connection import Attributes, FileAccess
from sandyard_server.providers.provider import WORKSPACE
from sandyard_server.sandboxes import Live
from sandyard_server.workspace import names
from sandyard_server.workspace.files import Files

TOOLS = "/opt/cli"
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


async def install_tool(file_sets: FileSets, live: Live, request: pb.InstallAgentToolRequest) -> str:
    """Builds the tool beside its place and then moves it in, so a failure leaves an older one whole."""
    checks.name("name", request.name)
    checks.environment("env", request.env)
    if not all(map(_VARIABLE.fullmatch, request.env)):
        raise InvalidArgument.at(
            "env", "a name may hold only letters, digits and '_', and not start with a digit"
        )
    entry_point = names.relative("entry_point", request.entry_point or f"bin/{request.name}").decode()
    tenant, connection, root = live.sandbox.tenant, live.connection, FileAccess("", Files(live).access.grants)
    found = await survey(file_sets.members(tenant, "files", request.files))
    if entry_point not in found.paths:
        raise InvalidArgument.at("entry_point", f"the files hold no {entry_point[:200]!r}")
    home, draft = f"{TOOLS}/{request.name}", f"{TOOLS}/.{secrets.token_hex(8)}"
    settings = "".join(f"{key}={shlex.quote(value)}\n" for key, value in sorted(request.env.items()))
    try:
        await write_in_parallel(
            connection, root, draft.encode(), file_sets.members(tenant, "files", request.files)
        )
        await connection.set_attributes(root, f"{draft}/{entry_point}".encode(), Attributes(mode=0o755))
        env_file = posixpath.join(draft, posixpath.dirname(entry_point), ".env").encode()
        await connection.write_file(
            root, env_file, once(settings.encode()), Attributes(0o600, live.user or None)
        )
        with contextlib.suppress(NotFound):
            await connection.remove(root, home.encode(), recursive=True)
        await connection.move(root, draft.encode(), home.encode(), overwrite=True)
    except BaseException:
        with contextlib.suppress(SandyardError):
            await connection.remove(root, draft.encode(), recursive=True)
        raise
    return f"{home}/{entry_point}"


async def load_files(
    file_sets: FileSets, live: Live, request: pb.LoadAgentFilesRequest
) -> pb.LoadAgentFilesResponse:
    path = posixpath.join(WORKSPACE.encode(), names.chosen("path", request.path, default=b"."))
    tenant = live.sandbox.tenant
    # Read twice, so that a bad archive writes nothing.
    found = await survey(file_sets.members(tenant, "files", request.files))
    await write_in_parallel(
        live.connection, Files(live).access, path, file_sets.members(tenant, "files", request.files)
    )
    return pb.LoadAgentFilesResponse(files=found.files, size=found.size)
