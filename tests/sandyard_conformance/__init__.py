"""Tests that every provider must pass, and what it takes to run them against one."""

from sandyard_conformance.server import Server
from sandyard_conformance.target import Target
from sandyard_conformance.waiting import FULL_SIZE, wait_until

__all__ = ["FULL_SIZE", "Server", "Target", "wait_until"]
