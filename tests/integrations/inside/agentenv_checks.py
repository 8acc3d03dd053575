import asyncio
import json
import os
from pathlib import Path

import pytest
from agent_env.a2a_agent import A2AAgent
from agent_env.a2a_agent.protocol import poll_a2a_task, send_a2a_message
from agent_env.artifact import DockerImageArtifact
from agent_env.config import get_config
from agent_env.providers.sandbox_providers.sandbox import NetworkPolicy
from agent_env.providers.sandbox_providers.sandbox_provider import (
    SandboxNotFoundError,
    build_sandbox_provider,
)

from sandyard import Client, InvalidArgument

ALLOWED, OTHER = os.environ["ALLOWED"], os.environ["OTHER"]


@pytest.fixture(scope="module", autouse=True)
def _config():
    """It names no `impl`, so the provider comes from its entry point."""
    Path(".agentenv").mkdir()
    Path(".agentenv/config.toml").write_text(
        f"[sandbox.providers.sandyard.config]\nmounts = {json.dumps(os.environ['MOUNTS'].split())}\n"
    )


async def ask(deployed, text):
    task, _ = await send_a2a_message(deployed.a2a_url, [{"kind": "text", "text": text}], text, None, 100)
    ended = await poll_a2a_task(deployed.a2a_url, task, 100, 0.1)
    return ended["status"]["message"]["parts"][0]["text"]


def test_the_frameworks_own_deploy_works_under_its_network_policy():
    image = DockerImageArtifact(id="fetcher", version=1, description="", image_name=os.environ["IMAGE"])
    agent = A2AAgent("fetcher", 1, image, {"COLOUR": "red"}, {"takes_credentials": False})
    policy = NetworkPolicy("allowlist", [ALLOWED], ["127.0.10.8/30"])

    async def scenario():
        deploying = agent.deploy(
            sandbox_type="sandyard",
            network_policy=policy,
            memory=512,
            ttl_seconds=900,
            attribution={"team": "a"},
        )
        deployed = await asyncio.wait_for(deploying, 120)
        assert deployed.agent_card["name"] == "fetcher"
        assert await ask(deployed, ALLOWED) == "hello from allowed.test"
        assert await ask(deployed, OTHER) == "refused"
        spec = Client().get(deployed.sandbox_id).info.spec
        assert (spec.limits.memory_mib, spec.ttl.seconds, spec.attribution["team"]) == (512, 900, "a")

        provider = build_sandbox_provider("sandyard")
        sandbox = await provider.get_sandbox(deployed.sandbox_id)
        assert sandbox.tunnel_urls == {8000: deployed.a2a_url}
        assert sandbox.network_policy.allow_cidrs == policy.allow_cidrs
        await sandbox.write_file_from_text("text ", "/opt/a/1")
        await sandbox.write_file_from_object(
            get_config().get_object_store().put("key", b"object "), "/opt/a/2"
        )
        await sandbox.write_file_from_url(os.environ["DOWNLOAD"], "/opt/a/3")
        ran = await sandbox.exec_with_output("sh", "-c", "cat /opt/a/*; echo $COLOUR >&2; exit 4")
        assert ran == (4, "text object hello from files.test", "red\n")

        await agent.close()
        with pytest.raises(SandboxNotFoundError):
            await provider.get_sandbox(deployed.sandbox_id)
        await provider.terminate_sandbox(deployed.sandbox_id)

    asyncio.run(scenario())


def test_a_misspelt_setting_is_named():
    with pytest.raises(InvalidArgument, match=r"config\.provder"):
        type(build_sandbox_provider("sandyard")).from_config(provder="local")
