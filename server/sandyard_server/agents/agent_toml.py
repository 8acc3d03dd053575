"""Reads an `agent.toml`, and reports every problem in it at once."""

import codecs
import difflib
import math
import re
import tomllib
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from sandyard.errors import InvalidArgument
from sandyard.v1 import network_pb2
from sandyard.v1.agent_pb2 import DOCKERFILE_USE_PREFERRED, DOCKERFILE_USE_REQUIRED, AgentSpec
from sandyard.v1.network_pb2 import NetworkPolicy, SecretUse
from sandyard_server import checks
from sandyard_server.network.policy import canonical_entry, canonicalize

T = TypeVar("T")

FILE_NAME = "agent.toml"
MAX_SIZE = 1 << 20
MAX_READY_SECONDS = 3600
_MAX_UNKNOWN = 50
_MODES = {
    "none": network_pb2.NETWORK_MODE_NONE,
    "allowlist": network_pb2.NETWORK_MODE_ALLOWLIST,
    "open": network_pb2.NETWORK_MODE_OPEN,
    "allow_all": network_pb2.NETWORK_MODE_OPEN,
}
_UNITS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,9})?) ?(ms|s|m|h|d|)")
_KINDS: dict[type, str] = {
    str: "text",
    bool: "true or false",
    int: "a whole number",
    list: "a list",
    dict: "a table",
}


class _Table:
    """Hands out a table's values, and notes each problem in place of raising it."""

    def __init__(self, values: dict[str, Any], prefix: str, problems: list[str]) -> None:
        self._values = values
        self.prefix = prefix
        self._problems = problems
        self._known: set[str] = set()
        self._tables: list[_Table] = []

    def has(self, key: str) -> bool:
        return key in self._values

    def take(self, key: str, read: Callable[[str, Any], T]) -> T | None:
        self._known.add(key)
        if key not in self._values:
            return None
        try:
            return read(self.prefix + key, self._values[key])
        except InvalidArgument as error:
            self._problems.append(error.message)
            return None

    def each(self, key: str, read: Callable[[str, Any], T], limit: int) -> list[T]:
        """Reads a list. A lone value stands for a list of one."""
        items = self.take(key, lambda field, value: _listed(field, value, limit)) or []
        holder = _Table({f"[{i}]": item for i, item in enumerate(items)}, self.prefix + key, self._problems)
        return [value for i in range(len(items)) if (value := holder.take(f"[{i}]", read)) is not None]

    def table(self, key: str, shorthand: str = "") -> "_Table":
        """With `shorthand`, `key = value` stands for a table that holds that one key."""

        def read(field: str, value: Any) -> dict[str, Any]:
            return (
                {shorthand: value}
                if shorthand and not isinstance(value, dict)
                else _typed(field, value, dict)
            )

        self._tables.append(_Table(self.take(key, read) or {}, f"{self.prefix}{key}.", self._problems))
        return self._tables[-1]

    def variables(self, key: str) -> dict[str, str]:
        table = self.table(key)
        found = {name: value for name in table._values if (value := table.take(name, _variable)) is not None}
        table.check(lambda: checks.environment(self.prefix + key, found))
        return found

    def check(self, test: Callable[[], object]) -> None:
        try:
            test()
        except InvalidArgument as error:
            self._problems.append(error.message)

    def report_unknown(self, everywhere: Collection[str]) -> None:
        for key in [key for key in self._values if key not in self._known][:_MAX_UNKNOWN]:
            self._problems.append(f"{self.prefix}{key[:64]}: is not a known key{self._hint(key, everywhere)}")
        for table in self._tables:
            table.report_unknown(everywhere)

    def known(self) -> list[str]:
        return [self.prefix + key for key in sorted(self._known)] + [
            k for t in self._tables for k in t.known()
        ]

    def _hint(self, key: str, everywhere: Collection[str]) -> str:
        if self.prefix and key in everywhere:
            return f"; move `{key}` above the first table"
        close = [name for name in everywhere if name.endswith(f".{key}") and "env" not in name.split(".")[0]]
        close = close or difflib.get_close_matches(key[:64].lower(), self._known, n=1)
        return f"; did you mean `{close[0]}`?" if close else ""


def read(data: bytes, files: Collection[str]) -> tuple[str, AgentSpec]:
    """Returns the agent's name, if it states one, and its spec. `files` are the paths in its folder."""
    problems: list[str] = []
    top = _Table(_load(data), "", problems)
    name = top.take("name", _name) or ""
    spec = AgentSpec(
        description=top.take("description", _text(4096)) or "",
        argv=top.take("command", _command),
        port=top.take("port", _number(1, 65535)) or 0,
    )
    _read_source(top, spec, files, problems)
    _read_sandbox(top, spec)
    _read_setup(top.table("setup", shorthand="commands"), spec)
    _read_metadata(top.table("metadata"), spec)
    spec.ready_timeout.FromMilliseconds(top.take("ready_timeout", _duration(MAX_READY_SECONDS)) or 120_000)
    if idle := top.take("idle_timeout", _duration(checks.YEAR)):
        spec.idle_timeout.FromMilliseconds(idle)
    if 0 < spec.sandbox.limits.disk_mib < spec.min_disk_mib:
        problems.append("resources.disk_mib: is less than metadata.min_disk_size_gb")
    top.report_unknown(top.known())
    if problems:
        heading = "has a problem" if len(problems) == 1 else f"has {len(problems)} problems"
        listing = "".join(f"\n- {problem}" for problem in problems)
        raise InvalidArgument(f"{FILE_NAME} {heading}:{listing}", field=FILE_NAME)
    return name, spec


def _load(data: bytes) -> dict[str, Any]:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidArgument.at(FILE_NAME, f"line {line} is not UTF-8; save the file as UTF-8") from None
    try:
        return tomllib.loads(re.sub(r"\r+\n?", "\n", text))
    except RecursionError:
        raise InvalidArgument.at(FILE_NAME, "is nested too deeply") from None
    except ValueError as error:
        hint = (
            "; it holds curly quotes, which TOML does not take"
            if re.search("= *[\u2018\u201c]", text)
            else ""
        )
        if "\u00a0" in text:
            hint += "; it holds a no-break space, which TOML does not take for a space"
        raise InvalidArgument.at(FILE_NAME, f"is not valid TOML: {error}{hint}") from None


def _read_source(top: _Table, spec: AgentSpec, files: Collection[str], problems: list[str]) -> None:
    spec.sandbox.image = top.take("image", _text(1024)) or ""
    spec.sandbox.snapshot = top.take("snapshot", _name) or ""
    build = top.take("dockerfile", _flag)
    stated = [key for key in ("image", "snapshot") if top.has(key)] + (["dockerfile"] if build else [])
    if len(stated) > 1:
        problems.append(f"{stated[1]}: cannot be used together with `{stated[0]}`")
    if build and "Dockerfile" not in files:
        problems.append("dockerfile: the folder holds no Dockerfile")
    if build or (build is None and not stated and "Dockerfile" in files):
        spec.dockerfile = DOCKERFILE_USE_PREFERRED if spec.argv and not build else DOCKERFILE_USE_REQUIRED
    if not (top.has("command") or stated or spec.dockerfile):
        problems.append(
            'command: is required without an image or a Dockerfile, as in command = "python3 agent.py"'
        )


def _read_sandbox(top: _Table, spec: AgentSpec) -> None:
    sandbox = spec.sandbox
    sandbox.provider = top.take("provider", _name) or ""
    sandbox.user = top.take("user", _user) or ""
    sandbox.docker_engine = top.take("docker_engine", _flag) or False
    sandbox.env.update(top.variables("default_env_vars") | top.variables("env"))
    sandbox.secrets.extend(top.each("secrets", _secret, 64))
    if ttl := top.take("ttl", _duration(checks.YEAR)):
        sandbox.ttl.FromMilliseconds(ttl)
    if (network := _network(top)) is not None:
        sandbox.network.CopyFrom(network)
    resources = top.table("resources")
    bounds = {"memory_mib": (8, 16 << 20), "processes": (8, 4 << 20), "disk_mib": (8, 1 << 30)}
    for key, read in {"cpus": _fraction(0.01, 1024), **{k: _number(*b) for k, b in bounds.items()}}.items():
        if (value := resources.take(key, read)) is not None:
            setattr(sandbox.limits, key, value)


def _read_setup(table: _Table, spec: AgentSpec) -> None:
    commands = table.each("commands", _script, 64)
    setup = AgentSpec.Setup(
        commands=commands, network=_network(table), secrets=table.each("secrets", _secret, 64)
    )
    setup.timeout.FromMilliseconds(table.take("timeout", _duration(86400)) or 1_800_000)
    if commands:
        spec.setup.CopyFrom(setup)


def _read_metadata(table: _Table, spec: AgentSpec) -> None:
    spec.default_model = table.take("default_model", _text(256)) or ""
    spec.min_disk_mib = math.ceil((table.take("min_disk_size_gb", _fraction(0, 1 << 20)) or 0) * 1024)
    spec.takes_credentials = table.take("takes_credentials", _flag) is not False


def _network(holder: _Table) -> NetworkPolicy | None:
    def mode(field: str, value: Any) -> network_pb2.NetworkMode.ValueType:
        if (found := _MODES.get(_typed(field, value, str).strip().lower())) is None:
            raise InvalidArgument.at(field, 'must be "none", "allowlist" or "open"')
        return found

    def entry(field: str, value: Any) -> str:
        try:
            return canonical_entry(_text(512)(field, value))
        except ValueError as error:
            raise InvalidArgument.at(field, str(error)) from None

    table = holder.table("network", shorthand="mode")
    policy = NetworkPolicy(
        mode=table.take("mode", mode) or network_pb2.NETWORK_MODE_UNSPECIFIED,
        allow=table.each("allow", entry, 1024),
    )
    table.check(lambda: canonicalize(table.prefix.rstrip("."), policy))
    return policy if holder.has("network") else None


def _typed(field: str, value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise InvalidArgument.at(field, f"must be {_KINDS[kind]}, not {_KINDS.get(type(value), 'this')}")
    return value


def _listed(field: str, value: Any, limit: int) -> list[Any]:
    items = value if isinstance(value, list) else [value]
    checks.count(field, items, limit)
    return items


def _flag(field: str, value: Any) -> bool:
    return _typed(field, value, bool)


def _text(limit: int) -> Callable[[str, Any], str]:
    def read(field: str, value: Any) -> str:
        checks.text(field, _typed(field, value, str), limit)
        if not value.strip():
            raise InvalidArgument.at(field, "must not be empty")
        return str(value.strip())

    return read


_script = _text(checks.MAX_ARGUMENT)


def _name(field: str, value: Any) -> str:
    checks.name(field, name := _typed(field, value, str).strip(), 64)
    return name


def _user(field: str, value: Any) -> str:
    checks.user(field, user := str(value) if type(value) is int else _typed(field, value, str))
    return user


def _variable(field: str, value: Any) -> str:
    if type(value) in (bool, int):
        return str(value).lower()
    if not isinstance(value, str):
        raise InvalidArgument.at(field, "must be text; put it in quotes")
    return value


def _command(field: str, value: Any) -> list[str]:
    if not isinstance(value, list):
        return ["/bin/sh", "-c", _script(field, value)]
    checks.count(field, value, 1024)
    if not value:
        raise InvalidArgument.at(field, "must not be empty")
    for index, item in enumerate(value):
        checks.text(f"{field}[{index}]", _typed(f"{field}[{index}]", item, str), checks.MAX_ARGUMENT)
    return value


def _number(low: int, high: int) -> Callable[[str, Any], int]:
    def read(field: str, value: Any) -> int:
        checks.between(field, number := _typed(field, value, int), low, high)
        return number

    return read


def _fraction(low: float, high: float) -> Callable[[str, Any], float]:
    def read(field: str, value: Any) -> float:
        if type(value) not in (int, float):
            raise InvalidArgument.at(field, "must be a number")
        checks.between(field, value, low, high)
        return float(value)

    return read


def _duration(limit: int) -> Callable[[str, Any], int]:
    """The reader gives milliseconds."""

    def read(field: str, value: Any) -> int:
        if isinstance(value, str) and (match := _DURATION.fullmatch(value.strip())):
            value = float(match[1]) * _UNITS[match[2]]
        if type(value) not in (int, float):
            raise InvalidArgument.at(field, 'must be seconds, or text such as "90s", "10m" or "2h"')
        checks.between(field, value, 0.001, limit)
        return int(value * 1000)

    return read


def _secret(field: str, value: Any) -> SecretUse:
    members = value if isinstance(value, dict) else {"name": value}
    if unknown := sorted(members.keys() - {"name", "env", "file", "bound"}):
        raise InvalidArgument.at(
            f"{field}.{unknown[0][:64]}", "is not one of `name`, `env`, `file` and `bound`"
        )
    texts = {key: _typed(f"{field}.{key}", members.get(key, ""), str) for key in ("name", "env", "file")}
    checks.name(field, texts["name"])
    bound = _flag(f"{field}.bound", members.get("bound", False))
    return SecretUse(name=texts["name"], env=texts["env"], file=texts["file"], bound=bound)
