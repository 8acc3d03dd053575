"""The limits on specs and commands that the protos state."""

from sandyard.errors import InvalidArgument
from sandyard.v1.process_pb2 import Command, Input, TerminalSize
from sandyard.v1.provider_pb2 import Capability, IsolationClass
from sandyard.v1.sandbox_pb2 import IdleAction, Limits, PullPolicy, SandboxSpec
from sandyard_server import checks
from sandyard_server.checks import MAX_ARGUMENT, MAX_PATH, MIB

ID_PREFIX = "sb-"
MAX_INPUT = 3 * MIB
#: A record must fit into a reply that default clients accept, with room to spare.
_MAX_SPEC = 2 * MIB
#: Linux usually allows this much for arguments and variables together.
_MAX_ARGV = 2 * MIB
_LIMIT_RANGES = {
    "cpus": (0.01, 1024),
    "memory_mib": (8, 1 << 24),
    "processes": (8, 1 << 22),
    "disk_mib": (8, 1 << 30),
}


def check_spec(spec: SandboxSpec, max_ttl: float) -> None:
    if spec.ByteSize() > _MAX_SPEC:
        raise InvalidArgument.at("spec", f"holds {spec.ByteSize():,} bytes; the limit is {_MAX_SPEC:,}")
    if spec.name:
        checks.name("spec.name", spec.name)
        if spec.name.startswith(ID_PREFIX):
            raise InvalidArgument.at("spec.name", f"must not start with `{ID_PREFIX}`, which marks ids")
    checks.labels("spec.labels", spec.labels)
    checks.labels("spec.attribution", spec.attribution)
    checks.environment("spec.env", spec.env)
    checks.user("spec.user", spec.user)
    checks.text("spec.provider", spec.provider, 128)
    checks.text("spec.image", spec.image, 1024)
    checks.text("spec.snapshot", spec.snapshot, 128)
    checks.text("spec.cwd", spec.cwd, MAX_PATH)
    if spec.cwd and not spec.cwd.startswith("/"):
        raise InvalidArgument.at("spec.cwd", "must be an absolute path")
    checks.enum("spec.pull_policy", spec.pull_policy, PullPolicy)
    checks.enum("spec.idle_action", spec.idle_action, IdleAction)
    _check_selection(spec)
    _check_limits(spec.limits)
    if spec.HasField("ttl"):
        checks.seconds("spec.ttl", spec.ttl, max_ttl)
    if spec.HasField("idle_timeout"):
        checks.seconds("spec.idle_timeout", spec.idle_timeout)
    if spec.use_entrypoint and spec.main.shell:
        raise InvalidArgument.at("spec.main.shell", "cannot follow an entrypoint; give `argv`")
    if spec.HasField("main"):
        check_command("spec.main", spec.main, may_be_empty=spec.use_entrypoint)


def check_command(field: str, command: Command, *, may_be_empty: bool = False) -> None:
    argv = command.argv
    if argv and command.shell:
        raise InvalidArgument.at(field, "give `argv` or `shell`, not both")
    if not (argv or command.shell or may_be_empty):
        raise InvalidArgument.at(field, "give `argv` or `shell`")
    if argv and not argv[0] and not may_be_empty:
        raise InvalidArgument.at(f"{field}.argv", "the program's name is empty")
    checks.count(f"{field}.argv", argv, 65536)
    total = sum(checks.text(f"{field}.argv", argument, MAX_ARGUMENT) for argument in argv)
    if total > _MAX_ARGV:
        raise InvalidArgument.at(f"{field}.argv", f"holds {total:,} bytes; the limit is {_MAX_ARGV:,}")
    checks.text(f"{field}.shell", command.shell, MAX_ARGUMENT)
    checks.environment(f"{field}.env", command.env)
    checks.text(f"{field}.cwd", command.cwd, MAX_PATH)
    checks.user(f"{field}.user", command.user)
    if command.HasField("timeout"):
        checks.seconds(f"{field}.timeout", command.timeout)
    if command.HasField("terminal"):
        check_terminal(f"{field}.terminal", command.terminal)


def check_terminal(field: str, size: TerminalSize) -> None:
    checks.between(f"{field}.rows", size.rows, 0, 65535)
    checks.between(f"{field}.columns", size.columns, 0, 65535)


def check_input(piece: Input) -> None:
    checks.count("input.data", piece.data, MAX_INPUT, "bytes")


def _check_selection(spec: SandboxSpec) -> None:
    selection = spec.selection
    for field, values, kind in (
        ("spec.selection.isolation", selection.isolation, IsolationClass),
        ("spec.selection.require", selection.require, Capability),
    ):
        checks.count(field, values, 128)
        for value in values:
            checks.enum(field, value, kind)
            if not value:
                raise InvalidArgument.at(field, "holds the unspecified value")
    checks.count("spec.selection.prefer", selection.prefer, 32)
    for name in selection.prefer:
        checks.name("spec.selection.prefer", name)


def _check_limits(limits: Limits) -> None:
    for field, value in limits.ListFields():
        checks.between(f"spec.limits.{field.name}", value, *_LIMIT_RANGES[field.name])
