"""`sandyard agent`, the asynchronous client and the demo."""

import json
import subprocess
import sys

import pytest

from harness import REPOSITORY
from harness.stage import open_gate
from sandyard import AsyncClient

HELLO = REPOSITORY / "examples/agents/hello"


@pytest.fixture
def run(server):
    def cli(*arguments, code=0, **options):
        done = server.cli("agent", *arguments, text=True, **options)
        assert done.returncode == code, done.stderr
        return done

    return cli


def test_deploy_send_and_remove(run):
    deployed = run("deploy", HELLO, "--name", "greeter", "--env", "GREETING=Hi")
    instance = deployed.stdout.strip()
    assert instance.startswith("ag-") and "creating a sandbox" in deployed.stderr
    answer = run("send", instance, "-", input="two words").stdout
    assert answer.startswith("Hi from ") and answer.endswith("! You sent 2 words: two words\n")
    assert f"/agents/{instance}." in run("url", "greeter").stdout
    assert any(
        line.split()[:4] == [instance, "greeter", "hello@1", "ready"]
        for line in run("ls").stdout.splitlines()
    )
    assert "listening on port 8000" in run("logs", "greeter").stdout
    run("rm", "greeter")
    assert "no agent instance" in run("get", instance, code=1).stderr


def test_the_exit_code_tells_how_a_task_ended(run, yard, shared):
    agent = shared("a2a-1")
    assert run("send", agent.id, "fail", code=1).stdout == "it broke\n"
    question = run("send", agent.id, "ask", code=3)
    task_id = question.stderr.split("--task ")[1].split()[0]
    assert (
        run("send", agent.id, "--task", task_id, "this", "--data", '{"a": "b"}').stdout
        == 'this\n{"a": "b"}\n'
    )
    task_id = run("send", agent.id, "gate cli", "--detach").stdout.strip()
    open_gate(yard, agent, "cli")
    assert run("attach", agent.id, task_id).stdout == "finished\n"


def test_validate_reports_on_a_folder_and_fails_a_faulty_agent(run, yard, deploy):
    report = run("validate", HELLO).stdout.splitlines()
    assert [line.split()[0] for line in report] == ["RESULT", *["passed"] * 4]
    assert not yard.agents.list(agent="hello")
    [card, *_] = json.loads(run("validate", deploy().id, "--json", code=1).stdout)["checks"]
    assert card["result"] == "RESULT_FAILED" and "defaultInputModes" in card["detail"]


def test_configure_and_call(run, shared, tmp_path):
    agent = shared("agentenv-protocol")
    (tmp_path / "SKILL.md").write_text("---\ndescription: From its front matter.\n---\n")
    done = run(
        "configure", agent.id, "--set", "role=tester", "--set", "top_p=0.5", "--skill", f"typed={tmp_path}"
    )
    assert "`top_p`" in done.stderr
    skills = json.loads(run("call", agent.id, "skill-config", "list").stdout)["skills"]
    assert skills["typed"] == {"description": "From its front matter."}


async def test_the_asynchronous_client(server):
    async with AsyncClient(server.address) as yard, await yard.agents.deploy(HELLO) as agent:
        streamed = [update.text async for update in agent.stream("one")]
        assert "".join(streamed) == (await agent.send("one")).text != ""


def test_the_demo():
    done = subprocess.run(
        [sys.executable, REPOSITORY / "examples/demo.py"], capture_output=True, text=True, timeout=170
    )
    assert done.returncode == 0, done.stderr
    assert "network:   lo\n" in done.stdout and "You sent 5 words" in done.stdout
