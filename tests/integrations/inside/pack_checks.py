import asyncio
import os

import pytest
from a2a_pack import A2AAgent, NoAuth, RunContext, skill
from a2a_pack.sandbox import SandboxRuntimeError, SandboxSpec

from sandyard import Client
from sandyard.integrations.a2a_pack import SandboxSettings, SandyardClient

IMAGE, ALLOWED, OTHER = (os.environ[name] for name in ("IMAGE", "ALLOWED", "OTHER"))
# Each test has event loops of its own, as a2a-pack's synchronous callers do.
client = SandyardClient()


class Calculator(A2AAgent[None, NoAuth]):
    name = "calculator"
    description = "Computes in a sandbox."
    auth_model = NoAuth

    @skill(description="Evaluates an expression.")
    async def compute(self, ctx: RunContext[NoAuth], expression: str) -> str:
        return (await ctx.sandbox.run_python(f"print({expression})", image=IMAGE)).stdout


def test_a_skill_runs_code():
    assert asyncio.run(Calculator().local_invoke("compute", sandbox=client, expression="6 * 7")) == "42\n"
    assert asyncio.run(client.list()) == []


def test_every_field_of_the_spec_holds():
    yard = Client()
    yard.secrets.put("PACK_KEY", "sixteen-letters!")
    spec = SandboxSpec("all", IMAGE, 64, 1, "pack-files", ("PACK_KEY",), (ALLOWED,), {"team": "a"})

    async def scenario():
        handle = await client.create(spec)
        record = yard.get("all").info
        assert (record.enforced.limits.cpus, record.spec.labels["team"], record.spec.image) == (1, "a", IMAGE)
        assert (await handle.shell('echo ${#PACK_KEY} "$PACK_KEY"')).stdout == f"16 {'*' * 16}\n"
        assert (await handle.exec("curl", ["-sSf", ALLOWED])).stdout == "hello from allowed.test"
        assert not (await handle.exec("curl", ["-sSf", OTHER])).ok
        assert "other.test" in await handle.logs()
        assert len((await handle.logs(tail=1)).splitlines()) == 1
        hungry = await handle.exec("python", ["-c", "b'x' * (200 << 20)"])
        assert hungry.exit_code == 137
        assert "memory limit" in hungry.stderr
        await (await client.get("all")).shell("echo kept >note")
        await handle.stop()
        assert await client.list() == ["all"]
        await client.remove("all")
        await client.remove("all")
        assert (
            await client.run_shell("cat /workspace/note", image=IMAGE, workspace="pack-files")
        ).stdout == "kept\n"

    asyncio.run(scenario())


def test_no_egress_means_no_network_whatever_the_settings():
    lenient = SandyardClient(settings=SandboxSettings(network="open"))
    assert not asyncio.run(lenient.run_shell(f"curl -sSf {OTHER}", image=IMAGE)).ok


def test_a_timeout_and_cut_output_say_so():
    late = asyncio.run(client.run_shell("sleep 100", image=IMAGE, timeout_seconds=0.2))
    assert (late.exit_code, late.stderr) == (124, "sandyard: timed out\n")
    assert asyncio.run(client.run_shell("head -c 11M /dev/zero", image=IMAGE)).truncated


def test_failures_are_the_frameworks_own_error(tmp_path):
    with pytest.raises(SandboxRuntimeError, match="ABSENT"):
        asyncio.run(client.create(SandboxSpec("secretive", IMAGE, secrets=("ABSENT",))))
    with pytest.raises(SandboxRuntimeError, match="sandyard serve"):
        asyncio.run(SandyardClient(f"unix://{tmp_path}/none").list())
    with Client().create(name="not-theirs") as box:
        with pytest.raises(SandboxRuntimeError, match="not-theirs"):
            asyncio.run(client.get("not-theirs"))
        asyncio.run(client.remove("not-theirs"))
        assert box.exec("true").ok
