"""What the project's own tests share."""

from harness.environments import CACHE, REPOSITORY, environment
from harness.needs import require, require_root
from sandyard_conformance import FULL_SIZE, Server, Target, wait_until

__all__ = [
    "CACHE",
    "FULL_SIZE",
    "REPOSITORY",
    "Server",
    "Target",
    "environment",
    "require",
    "require_root",
    "wait_until",
]
