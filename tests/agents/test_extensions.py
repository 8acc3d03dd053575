"""AgentEnv's extensions, against its own protocol package."""

import json

import pytest

from harness import stage, wait_until
from sandyard import AgentError, AlreadyExists, FailedPrecondition, InvalidArgument, NotFound, Unsupported
from sandyard.v1.agent_extension_pb2 import AgentCheck

TRIGGER = {"when": {"type": "step", "turn": 2, "cmp": "eq"}, "actions": [{"type": "say", "text": "go on"}]}
BUNDLE = {"SKILL.md": "# Deploy", "scripts/run é.sh": "#!/bin/sh\n", "empty": ""}


@pytest.fixture
def agent(shared):
    return shared("agentenv-protocol")


@pytest.fixture(scope="module")
def second(yard):
    options = stage.on_environment("agentenv-protocol", "agentenv_agent.py")
    options["folder"]["agent.toml"] += '\n[metadata]\ndefault_model = "small"'
    progress = []
    configuration = {"config": {"max_turns": 7, "colour": "red"}}
    with yard.agents.deploy(
        **options, name="second", configuration=configuration, on_progress=progress.append
    ) as agent:
        assert any("`colour`" in step for step in progress)
        assert list(agent.info.configured.config_keys) == ["max_turns"]
        yield agent


def show(agent):
    return json.loads(agent.send("show").text)


def test_config_is_cut_down_to_what_the_agent_supports(agent):
    assert agent.set_config(system_prompt="Be brief.", max_turns=3, temperature=0.2, name="renamed") == [
        "temperature"
    ]
    config = show(agent)["config"]
    assert (config["system_prompt"], config["max_turns"], agent.card["name"]) == ("Be brief.", 3, "renamed")
    with pytest.raises(InvalidArgument, match="agent-config set"):
        agent.set_config(max_turns="many")
    assert show(agent)["config"]["max_turns"] == 3


def test_everything_is_applied_again_after_a_crash_and_no_credential_is_shown(server, second, agent):
    for _ in range(2):
        second.set_config(api_key="sk-private-config")
        second.add_mcp_server("docs", "https://docs.test/mcp", {"Authorization": "Bearer private-header"})
        second.add_skill("notes", "Takes notes.", text="# Notes")
        second.add_skill("deploy", "Deploys.", bundle=BUNDLE)
        second.add_triggers(TRIGGER)
        second.set_peers({"helper": agent.id})
    before = show(second)
    assert (before["config"]["model"], before["config"]["max_turns"]) == ("small", 7)
    assert before["mcp"]["docs"]["headers"] == {"Authorization": "Bearer private-header"}
    assert before["skill_files"] == {"notes/SKILL.md": "# Notes"} | {
        f"deploy/{name}": text for name, text in BUNDLE.items()
    }
    with pytest.raises(AlreadyExists, match="replace"):
        second.add_mcp_server("docs", "https://other.test/mcp")

    with pytest.raises(AgentError, match="exited with code 9"):
        second.send("exit")
    assert show(second) == before
    assert [second.decide_triggers(turn)["parts"] for turn in (1, 2)] == [
        [],
        [{"kind": "text", "text": "go on"}],
    ]
    assert second.send("delegate helper again").text == "helper said: AGAIN"

    stored = b"".join(path.read_bytes() for path in server.state_dir.glob("*.db*"))
    assert second.id.encode() in stored
    for private in ("private-header", "sk-private-config"):
        assert private not in f"{second.refresh().info}{server.log}" and private.encode() not in stored


def test_peers_work_together_across_versions_and_reach_nothing_else(yard, agent, second, shared):
    second.set_peers({"shouter": agent.id, "echo": shared("a2a-1").id})
    agent.set_peers({"old": shared("a2a-0.2").id})
    assert second.send("delegate echo hello").text == "echo said: hello"
    assert second.send("delegate shouter delegate old relayed").text == "shouter said: old said: relayed"

    box, [base] = (
        yard.get(second.info.sandbox_id),
        [
            peer["url"]
            for peer in second.call_extension("peer-agents", "list")["peers"]
            if peer["name"] == "shouter"
        ],
    )
    [foreign] = [peer["url"] for peer in agent.call_extension("peer-agents", "list")["peers"]]

    def status(url):
        program = (
            "import sys, urllib.request as r\n"
            "try: print(r.urlopen(sys.argv[1]).status)\n"
            "except r.HTTPError as error: print(error.code)"
        )
        return int(box.exec(["python3", "-c", program, url]).stdout)

    card = "/.well-known/agent.json"
    assert [status(base + card), status(f"{base}/ext/agent-config"), status(foreign + card)] == [
        200,
        403,
        404,
    ]
    second.set_peers([])
    assert status(base + card) == 404


def test_trajectories_whole_paged_and_as_an_object(yard, agent):
    answer, events = agent.send("hello"), [{"heard": "hello"}, {"done": True}]
    assert agent.trajectory(answer.task_id) == agent.trajectory(context_id=answer.context_id) == events
    page = agent.trajectory(answer.task_id, after=0, limit=1)
    assert (page["events"], page["has_more"]) == (events[:1], True)
    assert (
        json.loads(b"".join(yard.agents.objects.download(agent.store_trajectory(answer.task_id).id)))
        == events
    )
    with pytest.raises(NotFound):
        agent.trajectory("unknown")


def test_a_saved_conversation_goes_on_in_another_agent(yard, agent, second):
    context_id = agent.send("write plan.txt step one").context_id
    saved = agent.save_state(context_id, workspace=True)
    assert second.load_state(saved, context_id="moved") == "moved"
    assert json.loads(second.send("recall", context_id="moved").text) == ["write plan.txt step one"]
    assert yard.get(second.info.sandbox_id).read_file("plan.txt") == b"step one"
    for each in (agent, second):
        assert not yard.get(each.info.sandbox_id).exec("find /tmp/agentenv-staging-* -type f").stdout


def test_a_changelog_replays_in_another_agent(yard, agent, second):
    with pytest.raises(FailedPrecondition, match="not on"):
        agent.collect_changelog()
    agent.enable_changelog()
    for text in ("first", "last"):
        agent.send(f"write log.txt {text}")
    increments = agent.collect_changelog()
    assert [increment.sequence for increment in increments] == [0, 1]
    assert second.apply_changelog(increments).count == 2
    assert yard.get(second.info.sandbox_id).read_file("log.txt") == b"last"
    with pytest.raises(InvalidArgument, match="must rise"):
        second.apply_changelog(increments[::-1])


def test_any_extension_can_be_called_as_its_card_describes(agent):
    assert agent.call_extension("urn:test:sums/v1", "add", {"numbers": [1, 2]}) == {"sum": 3}
    for arguments, problem in (
        (("urn:test:sums/v1", "add", {"digits": []}), r"takes \(numbers\)"),
        (("triggers", "erase"), "no operation `erase`"),
        (("clock", "now"), "does not advertise urn:agentenv:clock/v1"),
    ):
        with pytest.raises(Unsupported, match=problem):
            agent.call_extension(*arguments)


def test_what_a_card_does_not_advertise_is_refused(yard, deploy):
    plain = deploy()
    for attempt in (
        lambda: plain.set_config(role="x"),
        lambda: plain.add_mcp_server("a", "https://a.test"),
        lambda: plain.add_skill("a", "b", text="c"),
        lambda: plain.set_peers([plain.id]),
        lambda: plain.add_triggers(TRIGGER),
        lambda: plain.trajectory("t"),
        lambda: plain.save_state("c"),
        plain.enable_changelog,
        lambda: deploy(install_from=plain.id, sandbox=plain.info.sandbox_id),
        lambda: deploy(configuration={"config": {"role": "x"}}),
    ):
        with pytest.raises(Unsupported, match="does not advertise"):
            attempt()
    assert not plain.refresh().info.configured.ListFields()


def test_a_bad_configuration_changes_nothing(agent):
    good = {"name": "never", "url": "https://never.test"}
    for bad, problem in (
        ({"mcp_servers": [good, {"name": "b", "url": "file:///etc"}]}, r"mcp_servers\[1\]\.url"),
        ({"mcp_servers": [good | {"headers": {"A": "x\r\nB: y"}}]}, "line break"),
        ({"mcp_servers": [good, good]}, "twice"),
        (
            {"mcp_servers": [good], "skills": [{"name": "../x", "description": "d", "text": "t"}]},
            r"skills\[0\]\.name",
        ),
        (
            {
                "skills": [
                    {"name": "x", "description": "d", "bundle": {"files": [{"path": "a", "text": "t"}]}}
                ]
            },
            r"SKILL\.md",
        ),
    ):
        with pytest.raises(InvalidArgument, match=problem):
            agent.configure(bad)
    assert "never" not in show(agent)["mcp"]


def test_an_agent_installs_itself_as_its_card_declares(agent, create, deploy):
    box = create(mounts=stage.python_mounts("agentenv-protocol"))
    installed = deploy(install_from=agent.id, sandbox=box.id, name="guest")
    assert (installed.info.port, show(installed)["installed_as"]) == (8300, "guest")
    installed.delete()
    wait_until(lambda: b"agentenv_agent" not in box.exec("cat /proc/[0-9]*/cmdline").stdout)


def test_validate_checks_every_extension_and_replace_clears_what_it_added(second):
    gentle, thorough = second.validate(), second.validate(allow_changes=True)
    for report in (gentle, thorough):
        not_passed = {
            check.name: check.result for check in report.checks if check.result != AgentCheck.RESULT_PASSED
        }
        assert not_passed == dict.fromkeys(
            ["stream", "extension urn:test:sums/v1"], AgentCheck.RESULT_SKIPPED
        ), report
        assert len(report.checks) == 4 + len(second.info.extensions)

    second.configure({"mcp_servers": [{"name": "docs", "url": "https://new.test/mcp"}]}, replace=True)
    shown = show(second)
    assert (shown["mcp"]["docs"]["url"], shown["skills"], shown["config"]["max_turns"]) == (
        "https://new.test/mcp",
        [],
        1,
    )
