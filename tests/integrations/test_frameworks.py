"""Each adapter, under its real framework."""

import sys

import pytest

from harness import environment, images

# A first run builds the environment.
pytestmark = pytest.mark.timeout(1200)


@pytest.mark.targets("local", "docker")
def test_inspect(check_inside, target, online_server, image):
    only = () if target.name == "local" else ("-k", "self_check or evaluation")
    check_inside("frameworks", "inspect_checks.py", online_server, *only, IMAGE=image)


def test_openai_agents(check_inside, online_server, image):
    check_inside("frameworks", "openai_checks.py", online_server, IMAGE=image)


@pytest.mark.needs("memory_limit", "cpu_limit")
def test_a2a_pack(check_inside, online_server, image, site):
    allowed, other = site("allowed.test"), site("other.test")
    check_inside(
        "frameworks", "pack_checks.py", online_server, IMAGE=image, ALLOWED=allowed.url, OTHER=other.url
    )
    assert allowed.connections == 1
    assert other.connections == 0


def test_mcp(check_inside, online_server, site):
    allowed, other = site("allowed.test"), site("other.test")
    check_inside("frameworks", "mcp_checks.py", online_server, ALLOWED=allowed.url, OTHER=other.url)
    assert allowed.connections == 1
    assert other.connections == 0


def test_mcp_names_its_extra(server):
    refused = server.cli("mcp")
    assert refused.returncode == 1
    assert b"sandyard[mcp]" in refused.stderr


@pytest.mark.needs("memory_limit", "cpu_limit")
def test_agentenv(check_inside, target, online_server, site):
    allowed, other = site("allowed.test"), site("other.test")
    plain = site("files.test", tls=False)
    packages = next(environment("agentenv", with_sandyard=True).glob("lib/python*/site-packages"))
    agent = images.derive(
        images.debian(),
        "sandyard.test/agentenv:1",
        images.file("agent.py", AGENT),
        Entrypoint=[f"/mnt/python/bin/python{sys.version_info.major}.{sys.version_info.minor}"],
        Cmd=["/agent.py"],
        Env=[f"PATH={images.PATH}", "PYTHONPATH=/mnt/packages", "LD_LIBRARY_PATH=/mnt/python/lib"],
    )
    target.add_image(online_server, agent.archive, agent.tag)
    check_inside(
        "agentenv",
        "agentenv_checks.py",
        online_server,
        IMAGE=agent.tag,
        MOUNTS=f"{sys.base_prefix}:/mnt/python:ro {packages}:/mnt/packages:ro",
        ALLOWED=allowed.url,
        OTHER=other.url,
        DOWNLOAD=f"http://127.0.10.1:{plain.port}/",
    )
    assert allowed.connections == 1
    assert other.connections == 0


AGENT = """
import subprocess
from agentenv_protocol import a2a_agent as sdk

@sdk.a2a_agent(identity=sdk.AgentIdentity(name="fetcher", description="Fetches a URL.", version="1.0.0"))
class Agent(sdk.AgentEnvAgent):
    async def run(self, request: sdk.TaskRequest) -> sdk.TaskResult:
        done = subprocess.run(["curl", "-sSf", request.parts[0].text], capture_output=True, text=True)
        return sdk.TaskResult.text(done.stdout if done.returncode == 0 else "refused")

Agent().serve()
"""
