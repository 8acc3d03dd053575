"""Tells Sandyard's conformance suite how to set this provider up."""

import os
import signal
from pathlib import Path

import pytest

from sandyard_conformance import Target


class Host(Target):
    name = provider = "host"

    def set_up(self, stack):
        if os.environ.get("DISPOSABLE_MACHINE") != "1":
            pytest.exit("the suite's commands would run unconfined; use ./run-conformance")
        self.config = {"providers": {"local": {"enabled": False}, "host": {"waive_network": True}}}

    def destroy(self, server, sandbox):
        os.kill(int(sandbox.provider_ref), signal.SIGKILL)

    def leftovers(self, server, sandbox_id):
        return super().leftovers(server, sandbox_id) + list(map(str, Path("/workspace").glob(sandbox_id)))


TARGETS = [Host]
