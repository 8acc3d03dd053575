"""The provider's table in the config file."""

import os
import re
from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator

from sandyard_server.addresses import parse_address
from sandyard_server.settings import Section


class Resources(Section):
    cpu: int = Field(ge=1)
    #: In GB, as is `disk`.
    memory: int = Field(ge=1)
    disk: int | None = Field(None, ge=1)


class Agent37Options(Section):
    api_key: SecretStr = Field(
        default_factory=lambda: SecretStr(os.environ.get("AGENT37_API_KEY", "")), validate_default=True
    )
    api_url: str = "https://api.agent37.com"
    #: The key goes here, so it is never taken from a reply.
    instance_url: str = "https://{id}.agent37.app"
    template: str | None = None
    instance_type: Literal["default", "performance", "burstable", "vm"] | None = None
    resources: Resources | None = None
    #: The vendor's limits on `env`, which have changed before.
    max_env_entries: int = Field(64, ge=0)
    max_env_value_length: int = Field(4096, ge=0)
    max_env_bytes: int = Field(64_000, ge=0)
    #: The most that a file call moves through exec, when the instance's file API cannot do it.
    max_exec_transfer_bytes: int = Field(8 << 20, ge=4 << 20, le=1 << 30)
    create_timeout_seconds: float = Field(600, gt=0, le=3600)
    #: How long to look for an instance whose create got no usable reply.
    lost_create_seconds: float = Field(30, ge=0, le=3600)

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr) -> SecretStr:
        text = key.get_secret_value().strip()
        if not re.fullmatch(r"[\x21-\x7e]{0,1024}", text):
            raise ValueError("must be printable ASCII with no spaces")
        return SecretStr(text)

    @field_validator("api_url", "instance_url")
    @classmethod
    def _keeps_the_key_private(cls, url: str) -> str:
        parts = urlsplit(url)
        address = parse_address(parts.hostname or "")
        local = parts.scheme == "http" and address is not None and address.is_loopback
        if not (parts.hostname and parts.port != 0 and (parts.scheme == "https" or local)):
            raise ValueError("must start with https://, or with http:// for a loopback address")
        return url.rstrip("/")

    @field_validator("instance_url")
    @classmethod
    def _has_a_place_for_the_id(cls, url: str) -> str:
        if "{id}" not in url:
            raise ValueError("must hold {id}")
        return url
