"""The example plug-in, installed and tested the way that a third party would."""

import os
import re
import subprocess
import sys

import pytest

import sandyard
from harness import REPOSITORY, Server, require

EXAMPLE = REPOSITORY / "examples" / "host-provider"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Variables under which Python finds the package."""
    folder = tmp_path_factory.mktemp("plug-in")
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-cache", "--python", sys.executable]
    subprocess.run(
        [sys.executable, "-m", "uv", "pip", "install", *options, "--target", folder, EXAMPLE], check=True
    )
    return {"PYTHONPATH": str(folder)}


@pytest.mark.timeout(900)
def test_it_passes_the_shipped_suite(installed):
    require("bwrap")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, EXAMPLE / "run-conformance", "-q", "--tb=short"]
    run = subprocess.run(command, env=inherited | installed, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-12000:] + run.stderr
    passed = int(re.search(r"(\d+) passed in", run.stdout)[1])
    refused = sum(map(int, re.findall(r"(\d+) passed by an honest refusal", run.stdout)))
    assert passed - refused > 40


def test_it_is_chosen_only_by_a_request_that_names_it_and_accepts_the_hosts_network(installed, tmp_path):
    config = {"providers": {"local": {"enabled": False}, "host": {"folder": tmp_path}}}
    with Server(config, env=installed) as server:
        yard = server.client()
        with pytest.raises(sandyard.Unsupported, match="host has no isolation"):
            yard.create(network="open")
        with pytest.raises(sandyard.Unsupported, match="host lacks no_network"):
            yard.create(provider="host")
        box = yard.create(isolation=["host_process"], network="open")
        assert box.exec(["pwd"]).stdout.decode() == f"{tmp_path}/{box.id}\n"
        box.delete()
        assert not list(tmp_path.iterdir())
