"""Reserved host names, which other parts of the server offer. The server runs in the test's process."""

import tempfile
from pathlib import Path

import pytest
from aiohttp import web

from sandyard import AsyncClient
from sandyard_conformance.online import curl, output
from sandyard_server.assembly import running
from sandyard_server.caller import DEFAULT_TENANT, Caller, Role
from sandyard_server.network import Egress
from sandyard_server.settings import Settings

OWNER = Caller(DEFAULT_TENANT, Role.ADMIN, "test")


@pytest.fixture
async def parts(internet):
    with tempfile.TemporaryDirectory(prefix="yard-") as folder:
        settings = Settings(None, internet.config())
        async with (
            running(settings, Path(folder), [f"unix://{folder}/socket"]) as (app, addresses),
            AsyncClient(addresses[0]) as yard,
            await yard.create() as box,
            app.sandboxes.use(OWNER, box.id) as live,
        ):
            yield app.part(Egress), yard, box, live


async def test_a_handler_knows_its_caller_and_serves_only_those_granted(parts):
    egress, yard, box, live = parts

    async def greet(sandbox, request):
        return web.Response(text=f"{sandbox.id} {request.path} {await request.text()}")

    url = egress.offer_handler("peers", greet)
    await egress.grant(live, "peers")
    for route in ("", "--noproxy '*'"):
        assert output(await curl(box, route, "-d hi", f"{url}/a")) == f"{box.id} /a hi"
    assert b"does not allow other.test" in (await curl(box, "http://other.test/")).stdout
    async with await yard.create(allow=[url]) as stranger:
        assert b"cannot resolve" in (await curl(stranger, url)).stdout
    await egress.withdraw(box.id, "peers")
    assert b"does not allow peers" in (await curl(box, url)).stdout
    assert egress.tally == {"allowed": 2, "denied": 2, "failed": 1}


async def test_a_gateway_adds_the_operators_key_and_keeps_to_its_path(parts, site):
    egress, _, box, live = parts
    models = site("models.test", address="127.0.11.1")
    models.files["/v1/chat"] = b"answer"
    url, placeholder = egress.offer_gateway("models", f"{models.url}/v1/", b"operator-key")
    await egress.grant(live, "models")

    answer = output(await curl(box, f"-i -H 'Authorization: Bearer {placeholder}'", f"{url}/chat"))
    ((path, headers),) = models.requests
    assert (path, headers["Host"]) == ("/v1/chat", models.authority)
    assert headers["Authorization"] == "Bearer operator-key"
    assert answer.endswith("X-Saw: Bearer ************\r\n\r\nanswer")
    assert b"must not hold '..'" in (await curl(box, "--path-as-is", f"{url}/%2e%2e/admin")).stdout
