"""What callers say about a new sandbox."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from sandyard._command import CommandLine, check_keywords, make_command, path_text, user_text
from sandyard._fields import Seconds, build, duration, enum_value, enum_values, several
from sandyard.v1.network_pb2 import NetworkMode, NetworkPolicy, SecretUse
from sandyard.v1.provider_pb2 import Capability, IsolationClass, Selection
from sandyard.v1.sandbox_pb2 import IdleAction, Limits, PullPolicy, SandboxSpec
from sandyard.v1.workspace_pb2 import Mount, PathPolicy, Workspace


class SandboxOptions(TypedDict, total=False):
    """The fields of `SandboxSpec`, flattened. Enums take short names, and messages take dicts too."""

    #: A whole spec, over which the other options are laid.
    spec: SandboxSpec | None
    name: str | None
    labels: Mapping[str, str] | None
    attribution: Mapping[str, str] | None
    profile: str | None
    provider: str | None
    #: Acceptable isolation classes, such as `container`.
    isolation: Iterable[str | int] | None
    #: Capabilities that the provider must have, such as `pty`.
    require: Iterable[str | int] | None
    prefer: Iterable[str] | None
    image: str | None
    pull_policy: str | int | None
    snapshot: str | None
    env: Mapping[str, str] | None
    user: str | int | None
    cwd: str | os.PathLike[str] | None
    cpus: float | None
    memory_mib: int | None
    processes: int | None
    disk_mib: int | None
    read_only_root: bool | None
    main: CommandLine | None
    use_entrypoint: bool | None
    ttl: Seconds | None
    idle_timeout: Seconds | None
    #: `delete` or `stop`.
    idle_action: str | int | None
    #: `none`, `allowlist` or `open`. Entries in `allow` imply an allowlist.
    network: str | int | NetworkPolicy | None
    allow: Iterable[str] | None
    secrets: Iterable[str | SecretUse | Mapping[str, Any]] | None
    #: A string is the name of a workspace that outlives the sandbox.
    workspace: str | Workspace | Mapping[str, Any] | None
    #: Strings are `SOURCE:TARGET[:ro|rw]`, as on the command line.
    mounts: Iterable[str | Mount | Mapping[str, Any]] | None
    #: Folders beside the workspace that file calls may reach: `{"/tmp": "rw", "/etc": "ro"}`.
    path_policy: PathPolicy | Mapping[str, Any] | None
    docker_engine: bool | None


_AS_GIVEN = (
    *("name", "labels", "attribution", "profile", "provider", "image", "snapshot", "env"),
    *("read_only_root", "use_entrypoint", "docker_engine"),
)


def make_spec(options: SandboxOptions) -> SandboxSpec:
    check_keywords(options, SandboxOptions.__annotations__)
    get: Any = options.get
    limits = build(Limits, **{name: get(name) for name in ("cpus", "memory_mib", "processes", "disk_mib")})
    selection = build(
        Selection,
        isolation=enum_values(IsolationClass, get("isolation"), "isolation"),
        require=enum_values(Capability, get("require"), "require"),
        prefer=several(get("prefer")),
    )
    main = get("main")
    spec = build(
        SandboxSpec,
        **{name: get(name) for name in _AS_GIVEN},
        selection=selection if selection.ListFields() else None,
        pull_policy=enum_value(PullPolicy, get("pull_policy"), "pull_policy"),
        user=user_text(get("user")),
        cwd=path_text(get("cwd")),
        limits=limits if limits.ListFields() else None,
        main=None if main is None else make_command(main, {}),
        ttl=duration(get("ttl"), "ttl"),
        idle_timeout=duration(get("idle_timeout"), "idle_timeout"),
        idle_action=enum_value(IdleAction, get("idle_action"), "idle_action"),
        network=make_network(get("network"), get("allow")),
        secrets=[{"name": use} if isinstance(use, str) else use for use in several(get("secrets"))],
        **_storage(options),
    )
    if (base := get("spec")) is None:
        return spec
    merged = SandboxSpec()
    merged.CopyFrom(base)
    # Merging would append to lists, which widens an allowlist and garbles a command.
    for field, _ in spec.ListFields():
        if field.name not in ("labels", "attribution", "env", "limits"):
            merged.ClearField(field.name)  # type: ignore[arg-type]
    merged.MergeFrom(spec)
    return merged


def _storage(options: SandboxOptions) -> dict[str, Any]:
    mounts, workspace, policy = options.get("mounts"), options.get("workspace"), options.get("path_policy")
    if not mounts and workspace is None and policy is None:
        return {}
    from sandyard import manifest

    return {
        "mounts": [manifest.mount(one) for one in several(mounts)],
        "workspace": None if workspace is None else manifest.workspace(workspace),
        "path_policy": None if policy is None else manifest.path_policy(policy),
    }


def make_network(
    network: str | int | NetworkPolicy | None, allow: Iterable[str] | None
) -> NetworkPolicy | None:
    if isinstance(network, NetworkPolicy):
        return NetworkPolicy.FromString(
            network.SerializeToString() + build(NetworkPolicy, allow=several(allow)).SerializeToString()
        )
    if network is None and allow is None:
        return None
    entries = several(allow)
    # An empty list must say "none" aloud, or a profile's policy would stay in force.
    mode = "none" if network is None and not entries else network
    return build(NetworkPolicy, mode=enum_value(NetworkMode, mode, "network"), allow=entries)
