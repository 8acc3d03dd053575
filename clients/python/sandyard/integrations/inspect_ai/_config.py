"""Reads a task's sandbox config: settings, a file of them, or a Compose file with one service."""

import re
import shlex
from pathlib import Path
from typing import Any

from inspect_ai.util import ComposeConfig, is_compose_yaml, is_dockerfile
from pydantic import BaseModel

from sandyard import _documents
from sandyard.errors import InvalidArgument, Unsupported
from sandyard.integrations._settings import SandboxSettings

#: A Dockerfile is listed so that a task which has one is refused, and not run on another root.
CONFIG_FILES = [
    *("sandyard.toml", "sandyard.yaml", "compose.yaml", "compose.yml"),
    *("docker-compose.yaml", "docker-compose.yml", "Dockerfile"),
]

_RENAMED = {
    "image": "image",
    "working_dir": "cwd",
    "user": "user",
    "cpus": "cpus",
    "read_only": "read_only_root",
}
# Every sandbox has an init, and ends at once.
_NEEDLESS = ("init", "stop_grace_period")
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([kmg]?)b?", re.IGNORECASE)


def read_config(config: BaseModel | str | None) -> SandboxSettings:
    if config is None:
        return SandboxSettings()
    if isinstance(config, SandboxSettings):
        return config
    if isinstance(config, ComposeConfig):
        return _from_compose(config.model_dump(by_alias=True, exclude_none=True), "compose")
    if not isinstance(config, str):
        raise InvalidArgument.at("config", f"must be SandboxSettings or a file, not {type(config).__name__}")
    if is_dockerfile(config):
        raise Unsupported(f"{config}: Sandyard builds no images; build it, and name it in sandyard.toml")
    document = _documents.table(config, _documents.read(Path(config)))
    if is_compose_yaml(config) or "services" in document:
        return _from_compose(document, config)
    return SandboxSettings.parse(document, config)


def _from_compose(document: dict[str, Any], where: str) -> SandboxSettings:
    _refuse_others(document, where, ("services", "version", "name"))
    services = _documents.table(f"{where}.services", document.get("services"))
    if len(services) != 1:
        raise Unsupported(f"{where}: must have one service, since sandboxes share no network")
    ((name, service),) = services.items()
    where = f"{where}.services.{name}"
    service = _documents.table(where, _without_variables(service, where))
    _refuse_others(
        service, where, (*_RENAMED, *_NEEDLESS, "command", "environment", "mem_limit", "network_mode")
    )
    if not service.get("image"):
        raise InvalidArgument.at(f"{where}.image", "is required")
    mode = service.get("network_mode", "bridge")
    if mode not in ("none", "bridge"):
        raise Unsupported(f"{where}.network_mode: must be none or bridge")
    settings = {ours: service.get(theirs) for theirs, ours in _RENAMED.items()} | {
        "network": "none" if mode == "none" else "open",
        "use_entrypoint": True,
        "main": _words(service.get("command"), f"{where}.command"),
        "env": _variables(service.get("environment") or {}, f"{where}.environment"),
        "memory_mib": _mebibytes(service.get("mem_limit"), f"{where}.mem_limit"),
    }
    return SandboxSettings.parse(settings, where)


def _refuse_others(table: dict[str, Any], where: str, known: tuple[str, ...]) -> None:
    if others := [str(key) for key in table if key not in known and not str(key).startswith("x-")]:
        raise Unsupported(f"{where}: Sandyard has nothing like {', '.join(others)}; write a sandyard.toml")


def _without_variables(value: Any, where: str) -> Any:
    if isinstance(value, dict):
        return {key: _without_variables(item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [_without_variables(item, where) for item in value]
    if not isinstance(value, str):
        return value
    if re.search(r"\$[\w{]", value.replace("$$", "")):
        raise Unsupported(f"{where}: variables are not filled in; write the value, or $$ for a dollar sign")
    return value.replace("$$", "$")


def _words(command: object, where: str) -> object:
    try:
        return (shlex.split(command) if isinstance(command, str) else command) or None
    except ValueError as error:
        raise InvalidArgument.at(where, str(error)) from None


def _variables(given: object, where: str) -> dict[str, Any]:
    if isinstance(given, list):
        pairs = [str(item).partition("=") for item in given]
        given = {name: value if equals else None for name, equals, value in pairs}
    variables = _documents.table(where, given)
    for name, value in variables.items():
        if value is None:
            raise Unsupported(f"{where}.{name}: needs a value; this machine's variables are not passed on")
    return variables


def _mebibytes(size: object, where: str) -> int | None:
    if size is None:
        return None
    if not (match := _SIZE.fullmatch(str(size))):
        raise InvalidArgument.at(where, "must be a size such as 512m or 2g")
    return int(float(match[1]) * 1024 ** ["", "k", "m", "g"].index(match[2].lower())) >> 20
