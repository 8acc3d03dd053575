"""Mount commands that the operator has registered."""

import asyncio

from sandyard.errors import (
    DeadlineExceeded,
    FailedPrecondition,
    InvalidArgument,
    PermissionDenied,
    ProviderError,
)
from sandyard.v1.workspace_pb2 import Mount
from sandyard_server import checks
from sandyard_server.secrets import Secrets
from sandyard_server.secrets.catalog import check_name as check_secret_name
from sandyard_server.workspace import programs, remotes
from sandyard_server.workspace.mounts import daemon, options
from sandyard_server.workspace.mounts.place import Place
from sandyard_server.workspace.settings import MountCommand, WorkspaceSettings


class MountCommands:
    def __init__(self, settings: WorkspaceSettings, secrets: Secrets) -> None:
        self._settings = settings
        self._secrets = secrets

    def check(self, field: str, tenant: str, mount: Mount) -> MountCommand:
        source = mount.command
        checks.name(f"{field}.name", source.name)
        command = self._settings.mount_commands.get(source.name)
        if command is None or not command.is_for(tenant):
            raise PermissionDenied(
                f"{field}.name: {source.name} is not offered under [workspace.mount_commands]",
                field=f"{field}.name",
            )
        options.check_options(f"{field}.options", source.options, command.options)
        if missing := set(command.options) - set(source.options):
            raise InvalidArgument.at(f"{field}.options", f"needs `{min(missing)}`")
        if set(source.credentials) != set(command.credentials):
            wanted = " and ".join(command.credentials) or "nothing"
            raise InvalidArgument.at(f"{field}.credentials", f"must name a secret for exactly this: {wanted}")
        for key, name in source.credentials.items():
            check_secret_name(f"{field}.credentials[{key}]", name)
        return command

    async def attach(self, field: str, tenant: str, mount: Mount, place: Place) -> None:
        command = self.check(field, tenant, mount)
        await place.make()
        if await place.is_mounted():
            return
        hosts = [
            remotes.parse_url(f"{field} (the operator's hosts)", f"https://{host}")[0]
            for host in command.hosts
        ]
        credentials = {
            command.credentials[key]: await remotes.secret_for(
                self._secrets, tenant, f"{field}.credentials[{key}]", name, hosts
            )
            for key, name in mount.command.credentials.items()
        }
        argv = [*command.mount, *(command.read_only_args if mount.read_only else [])]
        seconds = self._settings.mount_seconds
        try:
            problem = await _run(command, argv, mount, place, credentials, seconds)
        except TimeoutError:
            raise DeadlineExceeded(f"{field}: {mount.command.name} took over {seconds:g} seconds") from None
        if problem is None and not await place.is_mounted():
            problem = "it ended with code 0, but mounted nothing"
        if problem is not None:
            raise FailedPrecondition(f"{field}: {mount.command.name} failed: {problem}", field=field)

    async def release(self, mount: Mount, place: Place, *, force: bool) -> None:
        command = self._settings.mount_commands.get(mount.command.name)
        if await place.is_mounted():
            problem: str | None = "its command is no longer in the config file"
            if command is not None and set(command.options) <= set(mount.command.options):
                seconds = min(self._settings.flush_seconds, 5) if force else self._settings.flush_seconds
                try:
                    problem = await _run(command, command.unmount, mount, place, {}, seconds)
                except TimeoutError:
                    problem = f"it took over {seconds:g} seconds"
            if problem is not None and not (force or mount.read_only):
                raise ProviderError(
                    f"writes to {mount.path} may not be stored, since unmounting failed: {problem}"
                )
        await place.remove()


async def _run(
    command: MountCommand,
    templates: list[str],
    mount: Mount,
    place: Place,
    credentials: dict[str, str],
    seconds: float,
) -> str | None:
    """Returns what went wrong, if anything did."""
    values = {**mount.command.options, "mountpoint": str(place.mountpoint), "cache": str(place.cache)}
    argv = [options.filled(template, values) for template in templates]
    env = programs.bare_environment(place.folder)
    env |= {name: options.filled(template, values) for name, template in command.env.items()}
    try:
        with daemon.launched(argv, env | credentials, place.folder) as program:
            async with asyncio.timeout(seconds):
                code = await daemon.ended(program.process)
            return (
                programs.complaint(program.output(), credentials.values()) or f"code {code}" if code else None
            )
    except (FileNotFoundError, PermissionError) as error:
        return f"cannot run {argv[0]}: {error.strerror}"
