"""Sandboxes as containers of a Docker daemon, with the guest as process 1."""

from sandyard_server.providers.docker.provider import DockerProvider

__all__ = ["DockerProvider"]
