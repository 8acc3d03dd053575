"""Configuration: flags beat `SANDYARD_*` variables, which beat the TOML file."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

from pydantic import BaseModel, ConfigDict, Field, SecretStr, ValidationError, create_model
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from sandyard.errors import InvalidArgument
from sandyard.locations import default_state_dir

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)


class Section(BaseModel):
    """A table of the config file. A key that it does not know is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class General(BaseModel):
    """The keys outside every table."""

    state_dir: Path = Field(default_factory=default_state_dir)
    #: Addresses beyond the state folder's own socket.
    listen: list[str] | str = []
    #: An admin token that works without being created first.
    token: SecretStr | None = None
    #: Allows listening beyond loopback without TLS.
    insecure: bool = False
    #: Providers to run that have no table of their own.
    enable: list[str] | str = []
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["auto", "console", "json"] = "auto"


class _Environment(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="SANDYARD_", env_nested_delimiter="__", env_ignore_empty=True
    )


class Settings:
    """Each part of the server reads its own table, so a part's keys are declared beside its code."""

    def __init__(self, config_file: Path | None, overrides: Mapping[str, Any]) -> None:
        self._file = _read_toml(config_file) if config_file else {}
        self._overrides = {key: value for key, value in overrides.items() if value not in (None, [])}
        self._known: set[str] = set()
        fields = {name: (field.annotation, field) for name, field in General.model_fields.items()}
        self.general = parse_table("", General, self._gather(fields))

    def section(self, name: str, model: type[M]) -> M:
        return parse_table(name, model, self._gather({name: (model, None)}).get(name, {}))

    def tables(self, name: str, kind: type[T]) -> dict[str, T]:
        """Reads the `[name.*]` tables, whose names the operator chooses."""
        tables = dict[str, kind]  # type: ignore[valid-type]
        holder = create_model("Tables", **cast(Any, {name: (tables, {})}))
        return cast(dict[str, T], getattr(parse_table("", holder, self._gather({name: (tables, {})})), name))

    def reject_unread(self) -> None:
        for key in self._file.keys() - self._known:
            close = difflib.get_close_matches(key, self._known, n=1)
            hint = f"; did you mean `{close[0]}`?" if close else ""
            raise InvalidArgument(f"config: unknown key `{key}`{hint}", field=key)

    def _gather(self, fields: dict[str, Any]) -> dict[str, Any]:
        self._known.update(fields)
        holder = create_model("Config", __base__=_Environment, **fields)
        try:
            environment = EnvSettingsSource(holder)()
        except SettingsError as error:
            raise InvalidArgument(f"config: a SANDYARD_ variable is malformed: {error}") from None
        merged: dict[str, Any] = {}
        for layer in (self._file, environment, self._overrides):
            merged = _overlay(merged, {key: layer[key] for key in fields if key in layer})
        return merged


def parse_table(name: str, model: type[M], values: object) -> M:
    """Validates a table, naming every key at fault. Values are not quoted, since some are secret."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(str(part) for part in (name, *problem["loc"]) if part != "")
            problems.append(
                f"{key}: {'unknown key' if problem['type'] == 'extra_forbidden' else problem['msg']}"
            )
        raise InvalidArgument("config: " + "; ".join(problems)) from None


def as_list(value: list[str] | str) -> list[str]:
    """Lets a list be typed as one comma-separated string, as in a variable."""
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


def _overlay(base: dict[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in top.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), dict)
        merged[key] = _overlay(base[key], value) if nested else value
    return merged


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        return tomllib.loads(data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except OSError as error:
        raise InvalidArgument(f"config: cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"config: {path} is not UTF-8 (byte {error.start}); save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidArgument(f"config: {path} is not valid TOML: {error}") from None
