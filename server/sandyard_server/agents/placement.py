"""One deploy's work before the agent starts: gets its sandbox, fills it, and settles its command."""

import contextlib
from dataclasses import dataclass

from sandyard.errors import FailedPrecondition, ImageError
from sandyard.v1.agent_pb2 import AgentVersion, FileSet
from sandyard.v1.agent_service_pb2 import DeployAgentRequest
from sandyard.v1.network_pb2 import NetworkPolicy
from sandyard.v1.sandbox_pb2 import Sandbox, SandboxSpec
from sandyard.v1.sandbox_service_pb2 import CreateSandboxRequest, UpdateSandboxRequest
from sandyard_server.agents import deploy_rules
from sandyard_server.agents.extensions.install import Recipe
from sandyard_server.agents.file_sets import FileSets, gzipped
from sandyard_server.agents.instance import SETUP_SUFFIX, Instance, Instances
from sandyard_server.agents.provisioning import FOLDER, Provisioner, Report, setup_network
from sandyard_server.agents.run import is_listening, serves_card
from sandyard_server.agents.wiring import Wiring
from sandyard_server.caller import Caller
from sandyard_server.providers.connection import Attributes, FileAccess
from sandyard_server.sandboxes import Live, Sandboxes
from sandyard_server.workspace.tar import pack

DEFAULT_PORT = 8000
#: An instance's own sandbox lives this much longer than it, so that the instance always goes first.
SANDBOX_SLACK = 60


@dataclass
class Placement:
    sandboxes: Sandboxes
    provisioner: Provisioner
    instances: Instances
    file_sets: FileSets
    wiring: Wiring
    caller: Caller
    request: DeployAgentRequest
    version: AgentVersion
    instance: Instance
    report: Report
    #: For an agent that installs itself.
    recipe: Recipe | None = None

    async def in_new_sandbox(self, ttl: float) -> None:
        agent = self.version.spec
        spec = deploy_rules.sandbox_spec(agent, self.request.spec)
        spec.labels.update(
            {
                "sandyard.agent": f"{self.version.agent}@{self.version.version}",
                "sandyard.instance": self.instance.id,
            }
        )
        lifetime = (
            ttl
            + self.instance.runtime.ready_seconds
            + len(agent.setup.commands) * agent.setup.timeout.seconds
        )
        spec.ttl.seconds = int(min(lifetime + SANDBOX_SLACK, self.sandboxes.settings.max_ttl_seconds))
        wants_build = bool(agent.dockerfile) and not (spec.image or spec.snapshot)
        built = wants_build and await self.provisioner.use_built_image(
            self.caller, self.version, spec, self.report
        )
        try:
            await self._fill_new(spec, built)
        except ImageError:
            if not built:
                raise
            # Someone has removed the image from the provider.
            await self.provisioner.forget_built_image(self.caller, self.version, spec.provider)
            await self.provisioner.use_built_image(self.caller, self.version, spec, self.report)
            await self._fill_new(spec, built)

    async def in_borrowed_sandbox(self) -> None:
        agent, info = self.version.spec, self.instance.info
        spec = deploy_rules.sandbox_spec(agent, self.request.spec)
        async with self.sandboxes.use(self.caller, self.request.sandbox) as live:
            deploy_rules.check_borrowed(agent, spec, live.sandbox, runs_setup=self.recipe is None)
            same_image = bool(spec.image) and spec.image == live.sandbox.spec.image
            if not (self.recipe or agent.argv or same_image):
                raise FailedPrecondition(
                    "the agent is started by its image, which a borrowed sandbox does not have"
                )
            await self._claim_port(live, (self.recipe and self.recipe.port) or agent.port)
            info.sandbox_id = live.sandbox.id
            folder = self.instance.runtime.folder = self.provisioner.folder_in(
                live.sandbox, f"-{self.instance.id}"
            )
            await self.instances.save(self.instance)
            self.report(f"using sandbox {info.sandbox_id}")
            if self.recipe:
                await self._prepare_install(live, self.recipe, folder)
                return
            await self.provisioner.copy_folder(live, self.version, folder)
            await self.provisioner.run_setup(live, self.version, folder, self.report)
            self._settle_command(live, spec, list(agent.argv), folder if agent.argv else "")

    async def _fill_new(self, spec: SandboxSpec, built: bool) -> None:
        agent, provisioner = self.version.spec, self.provisioner
        prepared = bool(agent.setup.commands) and await provisioner.use_setup_snapshot(
            self.caller,
            self.version,
            spec,
            self.report,
            request_id=self.instance.id + SETUP_SUFFIX,
            built=built,
        )
        set_up_here = bool(agent.setup.commands) and not prepared
        network = NetworkPolicy()
        if set_up_here:
            if agent.setup.secrets:
                raise FailedPrecondition(
                    "set-up with secrets of its own needs a provider with file-system snapshots"
                )
            self.report("this provider cannot keep a set-up, so it runs at each deploy")
            planned = await self.sandboxes.creator.design(self.caller, CreateSandboxRequest(spec=spec))
            network.CopyFrom(planned.spec.network)
            spec.network.CopyFrom(setup_network(self.version))
        sandbox = await self._create(spec)
        async with self.sandboxes.use(self.caller, sandbox.id) as live:
            folder = "" if built else FOLDER if prepared else provisioner.folder_in(sandbox)
            if folder and not prepared and (agent.argv or set_up_here):
                await provisioner.copy_folder(live, self.version, folder)
            if set_up_here:
                await provisioner.run_setup(live, self.version, folder, self.report)
                if network != spec.network:
                    await self.sandboxes.update(
                        self.caller, UpdateSandboxRequest(sandbox=sandbox.id, network=network)
                    )
            self.instance.info.port = agent.port or DEFAULT_PORT
            self._settle_command(live, spec, list(agent.argv), spec.cwd or (folder if agent.argv else ""))

    async def _create(self, spec: SandboxSpec) -> Sandbox:
        self.report("creating a sandbox")
        sandbox = await self.sandboxes.create(
            self.caller, CreateSandboxRequest(spec=spec, request_id=self.instance.id)
        )
        self.instance.info.sandbox_id = sandbox.id
        deploy_rules.check_disk(self.version.spec, sandbox)
        return sandbox

    async def _claim_port(self, live: Live, stated: int) -> None:
        """Another server's card on that port would pass for this agent's."""
        # Docker listens on a container's published port even while nothing is behind it.
        taken = serves_card if self.request.install.container else is_listening
        for port in [stated] if stated else range(DEFAULT_PORT, DEFAULT_PORT + 256):
            free = not await taken(live, port)
            if free and not any(
                (each.info.sandbox_id, each.info.port) == (live.sandbox.id, port) for each in self.instances
            ):
                self.instance.info.sandbox_id, self.instance.info.port = live.sandbox.id, port
                return
        raise FailedPrecondition(f"port {stated or DEFAULT_PORT} is in use in sandbox {live.sandbox.id}")

    async def _prepare_install(self, live: Live, recipe: Recipe, folder: str) -> None:
        archive, info = f"{folder}/agent-ctx.tar.gz", self.instance.info
        await live.connection.make_dir(
            FileAccess(), folder.encode(), Attributes(owner=live.user or None), parents=True
        )
        members = self.file_sets.members(info.tenant, "folder", FileSet(object_id=self.version.folder.id))
        async with contextlib.aclosing(members):
            await live.connection.write_file(
                FileAccess(live.user), archive.encode(), gzipped(pack(members)), Attributes()
            )
        self._settle_command(live, self.version.spec.sandbox, ["/bin/sh"], "")
        env = await self.wiring.gateway_env(self.instance, live) | live.env | dict(self.instance.command.env)
        values = {
            "work_dir": folder,
            "agent_ctx_tar": archive,
            "a2a_port": str(info.port),
            "agent_name": info.name or info.id,
            "workspace_dir": "/workspace",
            "host_workdir": live.cwd,
            "host_user": live.user.partition(":")[0] or "root",
            "trust_env": "",
            "litellm_extra_headers": env.get("LITELLM_EXTRA_HEADERS", "{}"),
            **{name.lower(): env[name] for name in ("LITELLM_BASE_URL", "LITELLM_API_KEY") if name in env},
            **({"container": self.request.install.container} if self.request.install.container else {}),
        }
        self.instance.command.argv[:] = recipe.argv(values)
        self.instance.runtime.detached = True

    def _settle_command(self, live: Live, spec: SandboxSpec, argv: list[str], cwd: str) -> None:
        agent, image, command = self.version.spec, live.sandbox.image_config, self.instance.command
        command.argv[:] = argv or [*image.entrypoint, *image.cmd]
        if not command.argv:
            raise FailedPrecondition(
                "agent.toml has no `command`, and the image has neither ENTRYPOINT nor CMD"
            )
        command.cwd, command.user = cwd, spec.user
        if agent.default_model:
            command.env["DEFAULT_MODEL"] = agent.default_model
        # A default must not hide a secret or the proxy's address.
        command.env.update({key: value for key, value in spec.env.items() if key not in live.env})
        command.env.update(self.request.env)
        command.env["A2A_PORT"] = str(self.instance.info.port)
        own_model = any(
            name in command.env or name in live.env for name in ("LITELLM_BASE_URL", "LITELLM_API_KEY")
        )
        self.instance.runtime.uses_gateway = agent.takes_credentials and not own_model
