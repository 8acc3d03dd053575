"""The lifecycle of sandboxes in a Docker daemon."""

import asyncio
import contextlib
from collections.abc import AsyncIterable, Mapping, Sequence

from sandyard.errors import FailedPrecondition, SandyardError, Unsupported
from sandyard.v1 import provider_pb2 as pb
from sandyard.v1.sandbox_pb2 import PULL_POLICY_IF_MISSING, Ending, Sandbox, SandboxSpec, SandboxStats
from sandyard_server.caller import Caller, Role
from sandyard_server.providers.connection import Connection
from sandyard_server.providers.docker import engine, names
from sandyard_server.providers.docker.builds import Builds
from sandyard_server.providers.docker.containers import UNCOVERED, Containers
from sandyard_server.providers.docker.daemon import Daemon, Json
from sandyard_server.providers.docker.images import Images, Report, config_of, config_of_snapshot
from sandyard_server.providers.docker.options import Options
from sandyard_server.providers.docker.retired import Retired
from sandyard_server.providers.docker.snapshots import Snapshots, sync_to_disk
from sandyard_server.providers.docker.sockets import Sockets
from sandyard_server.providers.docker.trial import Findings, Trial
from sandyard_server.providers.docker.watcher import Watcher, ending_of
from sandyard_server.providers.guest import GUEST_CAPABILITIES
from sandyard_server.providers.provider import BackingGone, Launch, Placement, Provider, ProviderContext
from sandyard_server.settings import parse_table

#: What the provider offers where the trial finds no gap.
_CAPABILITIES = (
    *GUEST_CAPABILITIES,
    pb.CAPABILITY_READ_ONLY_ROOT,
    pb.CAPABILITY_NO_NETWORK,
    pb.CAPABILITY_EGRESS_ALLOWLIST,
    pb.CAPABILITY_CLEANUP,
    pb.CAPABILITY_MEMORY_LIMIT,
    pb.CAPABILITY_CPU_LIMIT,
    pb.CAPABILITY_PROCESS_LIMIT,
    pb.CAPABILITY_DISK_LIMIT,
    pb.CAPABILITY_MULTIPLE_USERS,
    pb.CAPABILITY_IMAGES,
    pb.CAPABILITY_STOP_START,
    pb.CAPABILITY_STATS,
    pb.CAPABILITY_FILESYSTEM_SNAPSHOTS,
    pb.CAPABILITY_HOST_MOUNTS,
    pb.CAPABILITY_VOLUMES,
    pb.CAPABILITY_DOCKER_ENGINE,
    pb.CAPABILITY_OUT_OF_MEMORY_REPORT,
)
_PING_TIMEOUT = 10.0
_ENGINE_TRIAL_TIMEOUT = 90.0


class DockerProvider(Provider):
    def __init__(self, context: ProviderContext) -> None:
        super().__init__(context)
        self._options = options = parse_table(f"providers.{context.name}", Options, context.options)
        self._names = owner = names.Names(context.server_id, context.name)
        self._daemon = daemon = Daemon(options)
        self._containers = Containers(daemon, owner, Sockets(context.state_dir / "sockets"), options.runtime)
        self._engines = engine.Engines(daemon, owner, options.runtime)
        self._images = Images(daemon, options)
        self._retired = Retired(daemon, owner)
        self._snapshots = Snapshots(daemon, owner, context.state_dir)
        self._builds = Builds(daemon, owner, self._images, options, context.state_dir)
        self._watcher = Watcher(daemon, owner, context, self._engines.stop)
        self._trial = Trial(daemon, owner, self._containers, options, context.state_dir / "trial")
        self._findings: Findings | None = None
        self._trying = asyncio.Lock()
        #: Connections that a start has opened, until `connect` hands them over.
        self._opened: dict[str, Connection] = {}

    async def close(self) -> None:
        await self._watcher.close()
        for sandbox_id in list(self._opened):
            await self._release(sandbox_id)
        if self._findings is not None:
            with contextlib.suppress(SandyardError, TimeoutError):
                await asyncio.wait_for(self._findings.kit.withdraw(), 5)
        await self._daemon.close()

    async def describe(self) -> pb.ProviderInfo:
        info = pb.ProviderInfo(name=self.context.name, isolation=self._options.isolation_class)
        try:
            await self._daemon.call("GET", "version", timeout=_PING_TIMEOUT)
            gaps = (await self._find_out()).gaps
        except SandyardError as error:
            # What comes back may be another daemon, or one that is set up differently.
            self._findings = None
            info.problem = error.message
            return info
        info.healthy = True
        info.capabilities.extend(each for each in _CAPABILITIES if each not in gaps)
        info.gaps.extend(pb.ProviderInfo.Gap(capability=key, advice=advice) for key, advice in gaps.items())
        return info

    def check(self, spec: SandboxSpec) -> str | None:
        if not (spec.image or spec.snapshot or self._options.default_image):
            return "it needs an image, since there is no default one"
        if spec.limits.HasField("disk_mib") and (spec.read_only_root or spec.docker_engine):
            return UNCOVERED
        return None

    async def create(self, launch: Launch) -> Placement:
        sandbox = launch.sandbox
        findings = await self._find_out()
        if launch.binds and not findings.shares_files:
            raise Unsupported(findings.gaps[pb.CAPABILITY_HOST_MOUNTS])
        if launch.snapshot_id:
            image = await self._snapshots.image(launch.snapshot_id)
            config = config_of_snapshot(image)
        else:
            name = sandbox.spec.image or self._options.default_image
            image = await self._images.obtain(name, sandbox.spec.pull_policy, launch.report)
            self._images.refuse_foreign(name, image, findings.info["Arch"])
            config = config_of(image)
        ref = await self._containers.create(launch, findings.kit, image, config, direct=findings.direct)
        await self._start(launch, direct=findings.direct, fresh=True)
        if sandbox.spec.docker_engine:
            config.env["DOCKER_HOST"] = f"unix://{engine.SOCKET}"
        return Placement(ref, config)

    async def start(self, launch: Launch) -> Placement:
        container = await self._containers.inspect(launch.sandbox.id)
        if container is None:
            raise BackingGone(f"the container of sandbox {launch.sandbox.id} is no longer in Docker")
        await self.stop(launch.sandbox)
        direct = any(mount["Destination"] == names.SOCKET_DIR for mount in container["Mounts"])
        await self._start(launch, direct=direct, fresh=False)
        return Placement(container["Id"])

    async def stop(self, sandbox: Sandbox) -> None:
        await self._release(sandbox.id)
        if sandbox.spec.docker_engine:
            await self._engines.stop(sandbox.id)
        await self._containers.stop(sandbox.id)

    async def delete(self, sandbox_id: str) -> None:
        await self._release(sandbox_id)
        await self._containers.remove(sandbox_id)
        await self._retired.sweep()

    async def connect(self, sandbox: Sandbox, token: bytes) -> Connection:
        self._watcher.expect(sandbox.id, sandbox.generation)
        return self._opened.pop(sandbox.id, None) or self._containers.connect(sandbox.id, token)

    async def survey(self) -> Mapping[str, Ending | None]:
        filters = {"label": self._names.label_filter}
        found: dict[str, Ending | None] = {}
        running_engines = []
        for container in await self._daemon.call("GET", "containers/json", all=True, filters=filters):
            sandbox_id = container["Labels"].get(names.SANDBOX_LABEL)
            if sandbox_id in (None, "", names.TRIAL):
                continue
            if container["State"] == "paused":
                await self._snapshots.resume(container["Id"])
            runs = container["State"] in ("running", "paused")
            if f"/{self._names.container(sandbox_id)}" in container["Names"]:
                found[sandbox_id] = None if runs else ending_of(await self._containers.inspect(sandbox_id))
            else:
                found.setdefault(sandbox_id, ending_of(None))
                running_engines += [sandbox_id] if runs else []
        for sandbox_id in running_engines:
            if found[sandbox_id] is not None and ending_of(await self._containers.inspect(sandbox_id)):
                await self._engines.stop(sandbox_id)
        return found

    async def inspect(self, sandbox: Sandbox) -> Ending | None:
        ending = ending_of(await self._containers.inspect(sandbox.id))
        if ending is not None and sandbox.spec.docker_engine:
            await self._engines.stop(sandbox.id)
        return ending

    async def stats(self, sandbox: Sandbox) -> SandboxStats:
        path = f"containers/{self._names.container(sandbox.id)}/stats"
        sample = await self._daemon.call("GET", path, stream=False, **{"one-shot": True})
        memory = sample["memory_stats"]
        if "usage" not in memory:
            raise FailedPrecondition("Docker has no figures for the sandbox; has it ended?")
        detail = memory.get("stats", {})
        # As `docker stats` does, leave out the cache that the kernel would drop first.
        idle = detail.get("total_inactive_file", detail.get("inactive_file", 0))
        stats = SandboxStats(
            memory_bytes=max(memory["usage"] - idle, 0), processes=sample["pids_stats"].get("current")
        )
        stats.cpu_time.FromNanoseconds(sample["cpu_stats"]["cpu_usage"]["total_usage"])
        stats.time.GetCurrentTime()
        return stats

    async def snapshot(
        self, sandbox: Sandbox, snapshot_id: str, exclude: Sequence[str], *, for_fork: bool = False
    ) -> Sequence[str]:
        findings = await self._find_out()
        skipped = await self._snapshots.take(await self._container(sandbox), snapshot_id, exclude)
        if findings.shares_files:
            await asyncio.to_thread(sync_to_disk, findings.info["DockerRootDir"])
        return skipped

    async def delete_snapshot(self, snapshot_id: str) -> None:
        await self._retired.add(self._snapshots.name(snapshot_id))

    def build_refusal(self, caller: Caller) -> str | None:
        """Says why this caller's Dockerfiles are not built here, if they are not."""
        table = f"providers.{self.context.name}"
        if self._options.builds == "off":
            return f"the operator has turned off {table}.builds"
        if self._options.builders == "admins" and caller.role < Role.ADMIN:
            return f'a build needs the admin role, unless {table}.builders is "everyone"'
        return None

    async def build(self, context_tar: AsyncIterable[bytes], report: Report) -> str:
        """Builds the Dockerfile at the top of a tar archive. Only this provider has the image."""
        return await self._builds.build(context_tar, report, await self._daemon.call("GET", "info"))

    async def delete_build(self, image: str) -> None:
        """Removes what `build` returned once no sandbox uses it. Any other image is left alone."""
        if image.startswith(f"{self._names.repository('build')}:"):
            await self._retired.add(image)

    async def _start(self, launch: Launch, *, direct: bool, fresh: bool) -> None:
        sandbox = launch.sandbox
        self._opened[sandbox.id] = await self._containers.start(launch, direct=direct, fresh=fresh)
        if sandbox.spec.docker_engine:
            image = await self._images.obtain(
                self._options.engine_image, PULL_POLICY_IF_MISSING, launch.report
            )
            launch.report("starting the Docker engine")
            await self._engines.start(
                sandbox.id, await self._container(sandbox), image["Id"], sandbox.enforced.limits
            )

    async def _release(self, sandbox_id: str) -> None:
        self._watcher.forget(sandbox_id)
        if connection := self._opened.pop(sandbox_id, None):
            await connection.close()

    async def _container(self, sandbox: Sandbox) -> Json:
        if (container := await self._containers.inspect(sandbox.id)) is None:
            raise FailedPrecondition(f"the container of sandbox {sandbox.id} is no longer in Docker")
        return container

    async def _find_out(self) -> Findings:
        known = self._findings
        if known is not None and await known.kit.intact():
            return known
        async with self._trying:
            if self._findings is None or self._findings is known:
                findings = await self._trial.run()
                if problem := await self._engine_problem(findings):
                    findings.lack(problem, pb.CAPABILITY_DOCKER_ENGINE)
                self._findings = findings
            return self._findings

    async def _engine_problem(self, findings: Findings) -> str | None:
        name = self._options.engine_image
        if not name:
            return f"set providers.{self.context.name}.engine_image to an image with a rootless dockerd"
        if self._options.isolation != "container":
            return "a sidecar cannot share the network of a sandbox that has its own kernel"
        try:
            async with asyncio.timeout(_ENGINE_TRIAL_TIMEOUT):
                image = await self._images.obtain(name, PULL_POLICY_IF_MISSING, lambda _: None)
                await self._trial.try_engine(findings, self._engines, image["Id"])
        except TimeoutError:
            return f"{name} was not pulled and started in time; pull it, then restart the server"
        except SandyardError as error:
            return error.message
        return None
