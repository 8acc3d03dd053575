"""Finds and pulls images in the daemon."""

import base64
import contextlib
import json
import re
import time
from collections.abc import Callable

from sandyard.errors import ImageError
from sandyard.v1.sandbox_pb2 import PULL_POLICY_ALWAYS, PULL_POLICY_NEVER, ImageConfig, PullPolicy
from sandyard_server.images import reference
from sandyard_server.images.credentials import find_credentials
from sandyard_server.images.reference import Reference
from sandyard_server.providers.docker import names
from sandyard_server.providers.docker.daemon import Daemon, Json, Refusal
from sandyard_server.providers.docker.options import Options

Report = Callable[[str], None]

_SILENCE = 300.0
#: Docker retries a broken download after 5, 10, 15 and 20 seconds. The first retry is worth the wait.
_LATER_RETRY = re.compile(r"Retrying in \d\d seconds")


class Images:
    def __init__(self, daemon: Daemon, options: Options) -> None:
        self._daemon = daemon
        self._options = options

    async def obtain(self, name: str, policy: PullPolicy.ValueType, report: Report) -> Json:
        """Returns the daemon's description of an image."""
        wanted = reference.parse(name)
        path = f"images/{wanted}/json"
        local = policy == PULL_POLICY_NEVER or wanted.registry == names.NO_REGISTRY
        found = await self._daemon.find(path) if local or policy != PULL_POLICY_ALWAYS else None
        if found is None and local:
            why = "the pull policy is `never`" if policy == PULL_POLICY_NEVER else "no registry has it"
            raise ImageError(f"image {name} is not in Docker, and {why}")
        if found is None:
            await self._pull(name, wanted, report)
            if (found := await self._daemon.find(path)) is None:
                raise ImageError(f"the pull of image {name} was cut short")
        if labels_of(found).get(names.SNAPSHOT_LABEL):
            raise ImageError(f"image {name} is a snapshot, which only its own id can restore")
        return found

    def refuse_foreign(self, name: str, image: Json, architecture: str) -> None:
        if image["Os"] != "linux" or (image["Architecture"] != architecture and not self._options.emulation):
            platform = f"{image['Os']}/{image['Architecture']}"
            raise ImageError(f"image {name} is for {platform}, but Docker runs on linux/{architecture}")

    async def login(self, registry: str) -> Json:
        """The credentials for a registry, as the daemon takes them."""
        found = await find_credentials(registry, self._options.credentials_file)
        if found is None:
            return {}
        return {
            "serveraddress": "https://index.docker.io/v1/" if registry == reference.DOCKER_HUB else registry,
            "username": found.username,
            "password": found.password,
            "identitytoken": found.identity_token,
            "registrytoken": found.registry_token,
        }

    async def _pull(self, name: str, wanted: Reference, report: Report) -> None:
        params = {"fromImage": f"{wanted.registry}/{wanted.repository}", "tag": wanted.version}
        headers = {"X-Registry-Auth": as_header(await self.login(wanted.registry))}
        report(f"pulling {name}")
        progress = _Progress(report)
        messages = self._daemon.messages("images/create", params, headers=headers, silence=_SILENCE)
        try:
            async with contextlib.aclosing(messages):
                async for message in messages:
                    if _LATER_RETRY.match(message.get("status", "")):
                        raise ImageError(
                            f"cannot pull image {name}: layer {message['id']} keeps breaking off"
                        )
                    progress.note(message)
        except Refusal as refusal:
            raise ImageError(f"cannot pull image {name}: {refusal.said}") from refusal
        report(f"pulled {name}")


class _Progress:
    """Sums up the daemon's messages in one line a second."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._received: dict[str, int] = {}
        self._finished = 0
        self._due = 0.0

    def note(self, message: Json) -> None:
        status, layer = message.get("status"), message.get("id", "")
        if status in ("Pulling fs layer", "Already exists"):
            self._received.setdefault(layer, 0)
        elif status == "Downloading":
            self._received[layer] = message["progressDetail"].get("current", 0)
        self._finished += status in ("Pull complete", "Already exists")
        if status in ("Downloading", "Extracting", "Pull complete") and time.monotonic() >= self._due:
            self._due = time.monotonic() + 1
            megabytes = sum(self._received.values()) / 1e6
            self._report(f"{self._finished} of {len(self._received)} layers, {megabytes:.1f} MB received")


def as_header(value: Json) -> str:
    return base64.urlsafe_b64encode(json.dumps(value).encode()).decode()


def settings_of(image: Json) -> Json:
    return image.get("Config") or {}


def labels_of(image: Json) -> dict[str, str]:
    return settings_of(image).get("Labels") or {}


def config_of(image: Json) -> ImageConfig:
    config = settings_of(image)
    variables = (entry.partition("=") for entry in config.get("Env") or [])
    return ImageConfig(
        env={key: value for key, _, value in variables if key},
        user=config.get("User") or "",
        cwd=config.get("WorkingDir") or "",
        entrypoint=config.get("Entrypoint"),
        cmd=config.get("Cmd"),
        digest=image["Id"],
    )


def config_of_snapshot(image: Json) -> ImageConfig:
    return ImageConfig.FromString(base64.b64decode(labels_of(image)[names.CONFIG_LABEL]))
