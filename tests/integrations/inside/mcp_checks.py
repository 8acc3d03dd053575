import base64
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager

import mcp
import pytest

from sandyard import Client

pytestmark = pytest.mark.anyio
ALLOWED, OTHER = os.environ["ALLOWED"], os.environ["OTHER"]
COMMAND = [sys.executable, "-m", "sandyard", "mcp"]
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@asynccontextmanager
async def connected(*flags, env=os.environ):
    parameters = mcp.StdioServerParameters(command=COMMAND[0], args=[*COMMAND[1:], *flags], env=dict(env))
    async with mcp.Client(parameters) as client:
        yield client


@pytest.fixture(scope="module")
async def client():
    async with connected("--allow", ALLOWED, "--max-output", "1000", "--max-timeout", "100") as client:
        yield client


async def call(client, tool, fails=False, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error == fails, result.content
    return result.content[0].text


async def test_files_are_written_patched_run_and_read(client):
    await call(client, "write_file", path="app/sum.py", content="print(2 - 3)\n")
    patch = "*** Begin Patch\n*** Update File: app/sum.py\n@@\n-print(2 - 3)\n+print(2 + 3)\n*** End Patch"
    assert "app/sum.py" in await call(client, "apply_patch", patch=patch)
    assert "print(2 - 3)" in await call(client, "apply_patch", fails=True, patch=patch)
    ran = await call(client, "run_command", command="python3 sum.py; cat; exit 3", cwd="app", stdin="in")
    assert ran == "5\nin\n[exited with code 3]"
    assert await call(client, "read_file", path="app/sum.py") == "print(2 + 3)\n"
    assert "absent" in await call(client, "read_file", fails=True, path="absent")


@pytest.mark.parametrize("content", ['{"a": 1}', "null", "[1]", ""])
async def test_text_that_looks_like_json_stays_text(client, content):
    await call(client, "write_file", path="data", content=content)
    assert await call(client, "read_file", path="data") == content


async def test_long_output_is_cut_and_says_so(client):
    text = await call(client, "run_command", command="seq 100000")
    assert text.startswith("1\n2\n")
    assert text.endswith("\n100000\n[exited with code 0]")
    assert f"output cut: {588_895 - 1000} characters" in text
    assert len(text) < 1100


async def test_a_long_file_comes_in_parts_that_add_up(client):
    await call(client, "write_file", path="long", content="€" * 1000)
    whole, offset = "", 0
    while offset is not None:
        part, _, note = (await call(client, "read_file", path="long", offset=offset)).partition(
            "\n[output cut"
        )
        whole, offset = whole + part, int(re.search(r"offset=(\d+)", note)[1]) if note else None
    assert whole == "€" * 1000


async def test_an_image_is_shown(client):
    await call(client, "run_command", command="base64 -d >picture", stdin=PIXEL)
    (shown,) = (await client.call_tool("view_image", {"path": "picture"})).content
    assert (shown.mime_type, base64.b64decode(shown.data)) == ("image/png", base64.b64decode(PIXEL))
    assert "view_image" in await call(client, "read_file", fails=True, path="picture")
    assert "convert" in await call(client, "view_image", fails=True, path="/etc/passwd")


async def test_the_tools_cannot_widen_the_policy(client):
    tools = (await client.list_tools()).tools
    parameters = {name for tool in tools for name in tool.input_schema["properties"]}
    assert parameters == {"command", "timeout", "cwd", "stdin", "path", "offset", "content", "patch"}
    assert "hello from allowed.test" in await call(client, "run_command", command=f"curl -sSf {ALLOWED}")
    refused = await call(client, "run_command", command=f"curl -sSf {OTHER}", allow=[OTHER], network="open")
    assert "code 0" not in refused
    assert "at most 100" in await call(client, "run_command", fails=True, command="true", timeout=101)
    assert "timed out" in await call(client, "run_command", fails=True, command="sleep 100", timeout=0.2)


async def test_with_no_server_a_snapshot_carries_work_to_the_next_session():
    with tempfile.TemporaryDirectory() as state:
        env = {"PATH": os.environ["PATH"], "SANDYARD_STATE_DIR": state}
        async with connected(env=env) as first:
            await call(first, "write_file", path="note", content="kept")
            saved = re.search(r"--snapshot (\S+)`", await call(first, "snapshot"))[1]
        async with connected("--snapshot", saved, env=env) as second:
            assert await call(second, "read_file", path="note") == "kept"


def greeted(*flags):
    process = subprocess.Popen([*COMMAND, *flags], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    print(
        json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}),
        file=process.stdin,
        flush=True,
    )
    assert "no network" in json.loads(process.stdout.readline())["result"]["instructions"]
    return process


def test_a_signal_deletes_the_sandbox():
    with greeted("--label", "test=signal") as process:
        assert Client().count({"test": "signal"}) == 1
        process.terminate()
        process.wait(100)
    assert Client().count({"test": "signal"}) == 0


def test_a_sandbox_that_was_named_stays():
    with Client().create() as box:
        with greeted("--sandbox", box.id) as process:
            pass
        assert process.returncode == 0
        assert box.exec("true").ok
        mixed = subprocess.run([*COMMAND, "--sandbox", box.id, "--network", "none"], capture_output=True)
        assert b"takes no flags" in mixed.stderr
