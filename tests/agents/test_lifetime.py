"""Restarts, idleness, lifetimes and server restarts."""

import contextlib
import os
import random
import re
import signal
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from harness import FULL_SIZE, stage, wait_until
from harness.stage import await_state, log_of, scripted
from sandyard import Aborted, AgentError, FailedPrecondition, NotFound, SandboxNotRunning


def is_gone(agent):
    try:
        agent.refresh()
    except NotFound:
        return True
    return False


def process_with(mark):
    """The id, on the host, of the agent that has this as an argument."""
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if mark.encode() in path.read_bytes():
                return int(path.parent.name)
    raise AssertionError("the agent does not run")


def test_a_crashed_agent_restarts_with_growing_pauses_and_then_fails(yard, deploy):
    agent = deploy()
    box = yard.get(agent.info.sandbox_id)
    agent.send("sh sleep 654 >/dev/null 2>&1 &")
    with pytest.raises(AgentError, match=r"(?s)exited with code 5 during the call.*about to crash"):
        agent.send("exit 5")
    assert (agent.send("calls").text, agent.refresh().info.restarts) == ("1", 1)
    assert b"654" not in box.exec("cat /proc/[0-9]*/cmdline").stdout

    box.write_file("broken", b"")
    with pytest.raises(AgentError):
        agent.send("exit 5")
    await_state(agent, "failed")
    assert re.findall(r"restarting in (\S+) s", log_of(agent)) == ["0.02", "0.04", "0.08"]
    with pytest.raises(AgentError, match=r"(?s)has failed.*it cannot start any more"):
        agent.send("echo")
    box.exec("rm broken")
    agent.start()
    assert agent.send("echo back").text == "back"


@pytest.mark.targets("local", "docker")
def test_an_idle_agent_stops_and_wakes_with_its_files(yard, deploy):
    agent = deploy(idle_timeout=0.2)
    agent.send("sh echo kept > mark")
    box = yard.get(agent.info.sandbox_id)
    wait_until(lambda: (box.refresh(), box.state)[1] == "stopped")
    assert "idle" in agent.refresh().info.state_message
    with ThreadPoolExecutor() as pool:
        assert set(pool.map(lambda _: agent.send("sh cat mark").text, range(3))) == {"kept"}
    assert agent.refresh().info.restarts == 0


def test_a_running_task_keeps_an_agent_awake_however_it_was_started(yard, deploy):
    typed, outside, idle = (deploy(idle_timeout=0.3) for _ in range(3))
    typed.send("gate typed", wait=False)
    message = {"parts": [{"text": "gate outside"}]}
    httpx.post(
        f"{outside.url()}/a2a",
        json={"method": "message/send", "params": {"message": message}},
        trust_env=False,
        timeout=60,
    )
    for _ in range(2):
        idle.send("echo")
        await_state(idle, "stopped")
    for agent, name in ((typed, "typed"), (outside, "outside")):
        assert agent.refresh().state == "ready"
        stage.open_gate(yard, agent, name)
        await_state(agent, "stopped")


def test_a_lifetime_ends_the_instance_and_can_be_renewed(yard, deploy):
    renewed = deploy(ttl=30)
    renewed.update(ttl=5000)
    assert 4900 < yard.get(renewed.info.sandbox_id).info.expire_time.seconds - time.time() < 5100
    brief = deploy(ttl=0.1)
    wait_until(lambda: is_gone(brief))
    assert (yard.get(brief.info.sandbox_id).state, renewed.refresh().state) == ("deleted", "ready")


def test_an_instance_follows_what_happens_to_its_sandbox(yard, server, target, deploy, create):
    own, borrower = deploy(), deploy(sandbox=(lent := create()).id)
    box = yard.get(own.info.sandbox_id)
    box.stop()
    await_state(own, "stopped")
    assert own.send("echo woken").text == "woken"
    box.refresh()
    target.destroy(server, box.info)
    wait_until(lambda: own.refresh().info.restarts == 1)
    assert own.send("echo recovered").text == "recovered"

    lent.stop()
    await_state(borrower, "stopped")
    with pytest.raises(SandboxNotRunning):
        borrower.send("echo")
    lent.start()
    assert borrower.send("echo again").text == "again"
    for sandbox, agent in ((box, own), (lent, borrower)):
        sandbox.delete()
        wait_until(lambda agent=agent: is_gone(agent))


def test_racing_calls_leave_one_process_and_then_none(yard, deploy):
    agent = deploy(idle_timeout=0.05)
    box, choose = yard.get(agent.info.sandbox_id), random.Random(7).choice
    calls = [
        agent.stop,
        agent.start,
        box.stop,
        lambda: agent.send("exit 1"),
        *[lambda: agent.send("echo")] * 3,
    ]

    def attempt(call):
        with contextlib.suppress(FailedPrecondition, NotFound, Aborted):
            call()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(attempt, [choose(calls) for _ in range(400 if FULL_SIZE else 30)]))
        agent.start()
        assert agent.send("sh cat /proc/[0-9]*/cmdline | tr '\\0' '\\n' | grep -cx agent..y").text == "1"
        list(pool.map(attempt, [*calls, agent.delete, *calls]))
    assert is_gone(agent) and yard.get(box.id).state == "deleted"


def test_following_a_log_goes_on_through_a_stop_and_ends_with_the_instance(deploy):
    agent = deploy()
    entries = agent.logs(follow=True)
    next(entry for entry in entries if entry.output.data)
    agent.stop()
    agent.start()
    next(entry for entry in entries if b"started on" in entry.output.data)
    agent.delete()
    assert all(not entry.output.data.startswith(b"started") for entry in entries)


@pytest.mark.targets("local", "docker")
def test_everything_survives_a_killed_server(new_server, model):
    server = new_server(stage.config(model), env={"TEST_GATEWAY_KEY": stage.GATEWAY_KEY})
    yard = server.client()
    mark = uuid.uuid4().hex
    marked = scripted() | {"agent.toml": f'name = "marked"\ncommand = ["python3", "agent.py", "{mark}"]'}
    running, crashed, stopped = map(yard.agents.deploy, (scripted(), marked, scripted()))
    url, task_id = running.url(), running.send("gate later", wait=False).task_id
    stopped.stop()
    starting = []
    with ThreadPoolExecutor() as pool:
        folder = {"agent.toml": 'name = "slow"\ncommand = "sleep 600"'}
        pool.submit(server.client(reconnect_timeout=0).agents.deploy, folder, on_progress=starting.append)
        wait_until(lambda: any("starting the agent" in step for step in starting))
        server.kill()
    os.kill(process_with(mark), signal.SIGKILL)
    server.start()

    updates = running.attach(task_id)
    assert next(updates).state == "working"
    stage.open_gate(yard, running, "later")
    assert list(updates)[-1].text == "finished"
    assert (
        httpx.get(f"{url}/.well-known/agent.json", trust_env=False, timeout=60).json()["url"] == f"{url}/a2a"
    )
    assert "models" in running.send("fetch $LITELLM_BASE_URL/v1/models").text
    assert (running.refresh().info.restarts, log_of(running).count("started on")) == (0, 1)
    wait_until(lambda: crashed.refresh().info.restarts == 1)
    assert (stopped.refresh().state, stopped.send("echo up").text, crashed.send("echo up").text) == (
        "stopped",
        "up",
        "up",
    )
    wait_until(lambda: len(yard.agents.list()) == len(yard.list()) == 3)

    server.stop()
    server.start()
    assert running.task(task_id).state == "completed"
