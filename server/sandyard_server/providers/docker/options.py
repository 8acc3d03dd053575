"""The provider's table in the config file."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, field_validator
from yarl import URL

from sandyard.errors import InvalidArgument
from sandyard.v1.provider_pb2 import IsolationClass
from sandyard_server.images import reference
from sandyard_server.settings import Section


class Options(Section):
    #: `unix://PATH` or `tcp://HOST:PORT`. Empty means DOCKER_HOST, or the first usual socket that exists.
    host: str = ""
    #: Holds `ca.pem`, `cert.pem` and `key.pem`, and turns TLS on.
    tls_dir: Path | None = None
    #: A runtime that the daemon knows. Empty means its default.
    runtime: Annotated[str, Field(pattern=r"^[\w.-]{0,128}$")] = ""
    #: What that runtime provides, on the operator's word.
    isolation: Literal["container", "user_space_kernel", "lightweight_vm"] = "container"
    default_image: str = "python:3.12-slim"
    #: Docker's `config.json`, for registry credentials.
    credentials_file: Path | None = None
    #: Runs images of another architecture, where the daemon's host emulates it.
    emulation: bool = False
    #: The image of the engine sidecar. Empty means that sandboxes cannot have an engine.
    engine_image: str = ""
    #: Whether Dockerfiles are built, and whether their RUN steps have the daemon's network.
    builds: Literal["off", "offline", "online"] = "offline"
    #: Whose Dockerfiles. One can read any image in the daemon, and have the daemon fetch any URL.
    builders: Literal["admins", "everyone"] = "admins"

    @field_validator("host")
    @classmethod
    def _check_host(cls, host: str) -> str:
        if host and (problem := host_problem(host)):
            raise ValueError(problem)
        return host

    @field_validator("default_image", "engine_image")
    @classmethod
    def _check_image(cls, image: str) -> str:
        try:
            if image:
                reference.parse(image)
        except InvalidArgument as error:
            raise ValueError(error.message.partition(": ")[2]) from None
        return image

    @property
    def isolation_class(self) -> IsolationClass.ValueType:
        return IsolationClass.Value(f"ISOLATION_CLASS_{self.isolation.upper()}")

    def find_host(self) -> str:
        if host := self.host or os.environ.get("DOCKER_HOST"):
            return host
        sockets = [
            "/var/run/docker.sock",
            os.path.join(os.environ.get("XDG_RUNTIME_DIR", "/run"), "docker.sock"),
            os.path.expanduser("~/.docker/run/docker.sock"),
        ]
        return "unix://" + next(filter(os.path.exists, sockets), sockets[0])

    def find_tls_dir(self) -> Path | None:
        if self.tls_dir is None and not self.host and os.environ.get("DOCKER_TLS_VERIFY"):
            return Path(os.environ.get("DOCKER_CERT_PATH") or os.path.expanduser("~/.docker"))
        return self.tls_dir


def host_problem(host: str) -> str | None:
    if host.startswith("unix:///") and host.isprintable():
        return None
    try:
        url = URL(host)
        if url.scheme == "tcp" and url.host and url.port and not url.user and url.path_qs in ("", "/"):
            return None
    except ValueError:
        pass
    return "must be unix:///PATH or tcp://HOST:PORT (for ssh, forward the daemon's socket with `ssh -L`)"
