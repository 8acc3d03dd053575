"""The A2A URL, with the stock clients."""

import http.client
import json
import re
import subprocess
from urllib.parse import urlsplit

import httpx
import pytest

from harness import FULL_SIZE, environment, stage

CARD = "/.well-known/agent-card.json"
web = httpx.Client(trust_env=False, timeout=120)


def call(text, method="message/send"):
    message = {"messageId": "m", "role": "user", "parts": [{"kind": "text", "text": text}]}
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"message": message}}


def check_with_stock_client(kind, url, token, text, answer):
    command = [environment(kind) / "bin/python", stage.PROGRAMS / "stock_client.py", url, token, text]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert answer in seen["blocking"] and any(answer in event for event in seen["events"])
    for card in seen["cards"]:
        assert set(re.findall(r'url"?: ?"([^"]+)"', card)) == {f"{url}/rpc/v1"}


@pytest.mark.parametrize("kind", ["a2a-0.2", "a2a-1"])
def test_a_stock_client_of_each_version_works_with_the_token_in_the_url(shared, kind):
    check_with_stock_client(kind, shared(kind).url(), "", "hello from outside", "hello from outside")


@pytest.mark.targets("local", "docker")
def test_a_stock_client_finds_the_outside_address_and_waits_out_silences(shared):
    access = shared("a2a-0.3").access()
    check_with_stock_client(
        "a2a-0.3", access.bearer_url, access.token, "slow 12 70" if FULL_SIZE else "slow 0.1 0.1", "finished"
    )


def test_a_new_stock_client_reads_the_bearer_scheme(shared):
    access = shared("a2a-1").access()
    check_with_stock_client("a2a-1", access.bearer_url, access.token, "hello", "hello")


@pytest.mark.targets("local", "docker")
def test_updates_pass_unbuffered_and_a_dropped_call_keeps_its_task(yard, shared):
    agent = shared("a2a-0.3")
    address = web.get(agent.url() + CARD).json()["url"]
    with web.stream("POST", address, json=call("gate outside", "message/stream")) as response:
        halfway = next(line for line in response.iter_lines() if "halfway" in line)
    task_id = json.loads(halfway.removeprefix("data:"))["result"]["taskId"]
    stage.open_gate(yard, agent, "outside")
    assert list(agent.attach(task_id))[-1].text == "finished"


def test_the_card_names_the_public_url_that_the_operator_set(new_server):
    server = new_server({"ingress": {"public_url": "https://agents.example.com/yard"}})
    url = server.client().agents.deploy(stage.scripted()).url()
    assert url.startswith("https://agents.example.com/yard/agents/ag-")
    listening = re.search(r"http://127\.0\.0\.1:\d+", server.log)[0]
    assert (
        web.get(url.replace("https://agents.example.com/yard", listening) + CARD).json()["url"]
        == f"{url}/a2a"
    )


def test_only_the_instances_own_current_token_opens_it(deploy):
    agent, other = deploy(), deploy()
    old, access = agent.access(), agent.access(rotate=True)

    def status(url, token=None):
        return web.get(url + CARD, headers={"Authorization": f"Bearer {token}"} if token else {}).status_code

    assert [status(access.url), status(access.bearer_url, access.token)] == [200, 200]
    refused = [
        status(old.url),
        status(access.bearer_url),
        status(f"{access.bearer_url}."),
        status(access.bearer_url, other.access().token),
        status(access.url.replace(agent.id, "ag-unknown")),
    ]
    assert refused == [401] * 5
    agent.delete()
    assert status(access.url) == 401


def test_the_token_never_reaches_the_agent(deploy):
    access = deploy().access()
    headers = {"Authorization": f"Bearer {access.token}", "Referer": access.url, "X-Mine": "kept"}
    for response in (
        web.post(f"{access.bearer_url}/a2a", json=call("headers"), headers=headers),
        web.get(f"{access.url}/health?full=1", headers=headers),
    ):
        assert "kept" in response.text and access.token not in response.text
    assert response.json()["path"] == "/health?full=1"


@pytest.mark.parametrize(
    "path",
    [
        "/ext/peer-agents/mcp",
        "/ext/peer-agents/mcp/",
        "//ext//peer-agents/%6Dcp?x=1",
        "/ext/x/../peer-agents/mcp",
    ],
)
def test_the_peer_tools_cannot_be_reached_from_outside(shared, path):
    url = urlsplit(shared("agentenv-protocol").url())
    connection = http.client.HTTPConnection(url.netloc, timeout=60)
    connection.request("POST", url.path + path, "{}")
    response = connection.getresponse()
    assert response.status in (400, 403) and response.read().startswith(b"sandyard:")
    connection.close()


def test_a_request_wakes_a_stopped_agent_and_a_crash_is_a_bad_gateway(deploy):
    agent = deploy()
    address = f"{agent.url()}/a2a"
    agent.stop()
    assert "awake" in web.post(address, json=call("echo awake")).text
    crashed = web.post(address, json=call("exit 4"))
    assert crashed.status_code == 502 and "about to crash" not in crashed.text
