"""Finds out what an image says about running it, which Kubernetes does not tell.

ENV, USER and WORKDIR are observed in the first pod of an image, so they need no access to its registry.
A pod that runs the guest shows neither ENTRYPOINT nor CMD, so those come from the registry.
"""

import asyncio
from contextlib import aclosing
from dataclasses import replace

from sandyard.errors import ImageError, SandyardError
from sandyard.v1.sandbox_pb2 import PULL_POLICY_ALWAYS, ImageConfig, SandboxSpec
from sandyard_server.images import reference
from sandyard_server.images.registry import Repository
from sandyard_server.providers.connection import Connection
from sandyard_server.providers.kubernetes import interior, states
from sandyard_server.providers.kubernetes.api import Json
from sandyard_server.providers.kubernetes.manifests import DESCRIBER
from sandyard_server.providers.kubernetes.options import Options

_REMEMBERED = 1024
#: For a create that needs the entry point, and for one that merely may.
_REGISTRY_TIMEOUTS = {True: 60, False: 3}


class Images:
    def __init__(self, options: Options) -> None:
        self._options = options
        #: By the name in the request, with `digest` as the node gave it.
        self._known: dict[str, ImageConfig] = {}

    def knows(self, spec: SandboxSpec) -> bool:
        return spec.pull_policy != PULL_POLICY_ALWAYS and self._name(spec) in self._known

    async def learn(self, spec: SandboxSpec, pod: Json, connection: Connection) -> ImageConfig | None:
        """None if the pod was not made to describe its image, and the name now means another one."""
        name, digest = self._name(spec), states.container(pod, states.MAIN).get("imageID", "")
        described = states.container(pod, DESCRIBER)["state"].get("terminated")
        known = self._known.get(name)
        if known is None or known.digest != digest:
            if not described:
                return None
            user, _, folder = described.get("message", "").partition(" ")
            known = ImageConfig(
                env=_variables(await interior.read(connection, "/proc/self/environ"), pod),
                user="" if user == "0" else user,
                cwd="" if folder == "/" else folder,
                digest=digest,
            )
            if spec.image and not spec.use_entrypoint:
                await self._read_entrypoint(name, known, needed=False)
            self._known[name] = known
            if len(self._known) > _REMEMBERED:
                del self._known[next(iter(self._known))]
        return known

    async def complete(self, spec: SandboxSpec, known: ImageConfig) -> ImageConfig:
        if spec.use_entrypoint and not (known.entrypoint or known.cmd):
            await self._read_entrypoint(self._name(spec), known, needed=True)
        config = ImageConfig()
        config.CopyFrom(known)
        config.digest = known.digest.rpartition("@")[2]
        return config

    def _name(self, spec: SandboxSpec) -> str:
        return spec.image or self._options.default_image

    async def _read_entrypoint(self, name: str, config: ImageConfig, *, needed: bool) -> None:
        wanted = reference.parse(name)
        repository, _, digest = config.digest.partition("@")
        if repository == f"{wanted.registry}/{wanted.repository}":
            wanted = replace(wanted, version=digest)
        try:
            async with (
                asyncio.timeout(_REGISTRY_TIMEOUTS[needed]),
                aclosing(Repository(wanted, self._options.image_settings)) as registry,
            ):
                found = (await registry.resolve()).config
        except (SandyardError, TimeoutError) as error:
            if needed:
                problem = (
                    f"cannot read the ENTRYPOINT of {name} from its registry: {str(error) or 'timed out'}"
                )
                raise ImageError(f"{problem}; give the command in `main` instead") from None
        else:
            config.entrypoint[:], config.cmd[:] = found.entrypoint, found.cmd


def _variables(environ: str, pod: Json) -> dict[str, str]:
    """Leaves out what the kubelet and the runtime add."""
    added = (f"HOSTNAME={pod['spec']['hostname']}", "HOME=/root", "HOME=/")
    entries = [entry.partition("=") for entry in environ.split("\0") if entry not in added]
    return {
        key: value
        for key, _, value in entries
        if key and not key.startswith(("KUBERNETES_PORT", "KUBERNETES_SERVICE_"))
    }
