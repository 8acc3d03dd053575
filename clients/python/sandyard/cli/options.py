"""The flags that describe a sandbox, for every command that makes one."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sandyard.cli import values

if TYPE_CHECKING:
    from sandyard import SandboxOptions

SandboxArgument = Annotated[
    str, typer.Argument(metavar="SANDBOX", help="Its id or name.", show_default=False)
]
SandboxArguments = Annotated[
    list[str], typer.Argument(metavar="SANDBOX...", help="Ids or names.", show_default=False)
]


def _flag(panel: str, names: str, metavar: str | None, text: str) -> Any:
    return typer.Option(*names.split(), metavar=metavar, help=text, rich_help_panel=panel, show_default=False)


_basic = functools.partial(_flag, "Sandbox")
_limit = functools.partial(_flag, "Limits")
_reach = functools.partial(_flag, "Network, secrets and files")
_place = functools.partial(_flag, "Choice of provider")

Text = str | None
Texts = list[str] | None
Env = Annotated[Texts, _basic("--env -e", "NAME[=VALUE]", "A variable. With no value, the one set here.")]
User = Annotated[Text, _basic("--user -u", "USER[:GROUP]", "Who runs commands.")]
Cwd = Annotated[Text, _basic("--cwd -w", "DIR", "Where commands start.")]
Labels = Annotated[Texts, _basic("--label -l", "KEY=VALUE", "A label. May be repeated.")]
Ttl = Annotated[Text, _limit("--ttl", "TIME", "Delete it after this long, such as 90, 10m or 2h.")]
Allow = Annotated[Texts, _reach("--allow", "HOST", "A host, *.domain or CIDR range that it may reach.")]
Network = Annotated[Text, _reach("--network", "MODE", "none, allowlist or open.")]
OnlyLabels = Annotated[Texts, typer.Option("--label", "-l", metavar="KEY=VALUE", help="Only those with it.")]
Scope = Annotated[
    Text, typer.Option("--scope", metavar="SCOPE", help="workspace, or filesystem where there is that.")
]
Tenant = Annotated[Text, typer.Option(metavar="NAME", help="The tenant that is meant.")]


@dataclasses.dataclass
class SandboxFlags:
    image: Annotated[Text, _basic("--image", "IMAGE", "An OCI image, such as python:3.12-slim.")] = None
    pull: Annotated[Text, _basic("--pull", "POLICY", "if-missing, always or never.")] = None
    snapshot: Annotated[Text, _basic("--snapshot", "ID", "Start from a snapshot.")] = None
    profile: Annotated[Text, _basic("--profile", "NAME", "A spec from the server's config file.")] = None
    name: Annotated[Text, _basic("--name", "NAME", "A name to use in place of the id.")] = None
    label: Labels = None
    attribution: Annotated[Texts, _basic("--attribution", "KEY=VALUE", "Who or what it is for.")] = None
    env: Env = None
    user: User = None
    cwd: Cwd = None
    read_only: Annotated[bool, _basic("--read-only", None, "Make the root file system read-only.")] = False
    docker_engine: Annotated[bool, _basic("--docker-engine", None, "Give it a Docker engine.")] = False
    cpus: Annotated[float | None, _limit("--cpus", "CORES", "CPU time, such as 0.5.")] = None
    memory: Annotated[Text, _limit("--memory --memory-mib -m", "SIZE", "Such as 512m or 2g.")] = None
    disk: Annotated[Text, _limit("--disk --disk-mib", "SIZE", "Such as 10g.")] = None
    processes: Annotated[int | None, _limit("--processes", "COUNT", "Processes and threads.")] = None
    ttl: Ttl = None
    idle_timeout: Annotated[Text, _limit("--idle-timeout", "TIME", "End it when unused this long.")] = None
    idle_action: Annotated[Text, _limit("--idle-action", "ACTION", "delete or stop.")] = None
    allow: Allow = None
    network: Network = None
    secret: Annotated[Texts, _reach("--secret", "NAME", "A secret; add ,env=VARIABLE or ,file=PATH.")] = None
    mount: Annotated[
        Texts, _reach("--mount", "SOURCE:TARGET[:rw]", "A path, workspace:NAME or volume:NAME.")
    ] = None
    workspace: Annotated[Text, _reach("--workspace", "NAME", "A /workspace that outlives it.")] = None
    grant: Annotated[Texts, _reach("--grant", "DIR[:rw]", "Confine file calls to /workspace and these.")] = (
        None
    )
    manifest: Annotated[Path | None, _reach("--manifest", "FILE", "Files and accounts to start with.")] = None
    provider: Annotated[Text, _place("--provider", "NAME", "The only provider to consider.")] = None
    isolation: Annotated[Texts, _place("--isolation", "CLASS", "An acceptable isolation class.")] = None
    require: Annotated[Texts, _place("--require", "CAPABILITY", "What the provider must enforce.")] = None
    prefer: Annotated[Texts, _place("--prefer", "NAME", "A provider to try first.")] = None

    def options(self) -> "SandboxOptions":
        """The keywords of `create`, but for the manifest."""
        return {
            "image": self.image,
            "pull_policy": self.pull,
            "snapshot": self.snapshot,
            "profile": self.profile,
            "name": self.name,
            "labels": values.pairs(self.label, "--label"),
            "attribution": values.pairs(self.attribution, "--attribution"),
            "env": values.variables(self.env),
            "user": self.user,
            "cwd": self.cwd,
            "read_only_root": self.read_only,
            "docker_engine": self.docker_engine,
            "cpus": self.cpus,
            "memory_mib": values.mebibytes(self.memory, "--memory"),
            "disk_mib": values.mebibytes(self.disk, "--disk"),
            "processes": self.processes,
            "ttl": values.duration(self.ttl, "--ttl"),
            "idle_timeout": values.duration(self.idle_timeout, "--idle-timeout"),
            "idle_action": self.idle_action,
            "allow": values.words(self.allow),
            "network": self.network,
            "secrets": [values.secret_use(text) for text in self.secret or ()],
            "mounts": self.mount,
            "workspace": self.workspace,
            "path_policy": dict(map(_grant, self.grant)) if self.grant else None,
            "provider": self.provider,
            "isolation": values.words(self.isolation),
            "require": values.words(self.require),
            "prefer": values.words(self.prefer),
        }


def _grant(text: str) -> tuple[str, str]:
    return (text[:-3], text[-2:]) if text.endswith((":ro", ":rw")) else (text, "ro")


def with_sandbox_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows a command's parameter `flags: SandboxFlags` to Typer as one option for each field."""
    fields = dataclasses.fields(SandboxFlags)

    @functools.wraps(command)
    def gather(**given: Any) -> None:
        command(flags=SandboxFlags(**{field.name: given.pop(field.name) for field in fields}), **given)

    keyword = inspect.Parameter.KEYWORD_ONLY
    own = inspect.signature(command, eval_str=True).parameters.values()
    parameters = [parameter.replace(kind=keyword) for parameter in own if parameter.name != "flags"]
    parameters += [inspect.Parameter(f.name, keyword, default=f.default, annotation=f.type) for f in fields]
    vars(gather)["__signature__"] = inspect.Signature(parameters)
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gather
