"""Sandboxes as pods of a Kubernetes cluster, with the guest as process 1."""

from importlib.util import find_spec

from sandyard_server.providers.kubernetes.provider import KubernetesProvider

# The library takes a second to load, so that waits until it is used. Its absence must show at once.
if find_spec("kubernetes_asyncio") is None:
    raise ImportError("No module named 'kubernetes_asyncio'")

__all__ = ["KubernetesProvider"]
