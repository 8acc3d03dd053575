"""Deploys: what they make, and that a failed one leaves nothing."""

import io
import json
import os
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import FULL_SIZE, REPOSITORY, engine_image, images, stage, wait_until
from harness.stage import scripted
from sandyard import AgentError, AlreadyExists, FailedPrecondition, InvalidArgument, NotFound, Unsupported


@pytest.fixture
def leaves_nothing(yard):
    def everything():
        listed = (yard.list(), yard.agents.list(), yard.snapshots.list())
        versions = {(agent.name, agent.latest_version) for agent in yard.agents.definitions()}
        return {each.id for found in listed for each in found} | versions

    before = everything()
    yield
    wait_until(lambda: not everything() - before, what="the deploy to be undone")


def only(command, toml=""):
    return {"agent.toml": f'name = "failing"\ncommand = {json.dumps(command)}\n{toml}'}


def fetch(model):
    return f"python3 -c 'import sys, urllib.request as r; r.urlopen(sys.argv[1])' {model.url}/setup"


def test_environment_is_defaults_then_call_values_then_the_port(deploy):
    toml = 'port = 9123\n[default_env_vars]\nA = "default"\nB = "default"\nA2A_PORT = "1"'
    agent = deploy(scripted(toml), env={"B": "call $x", "A2A_PORT": "2"})
    assert agent.send('sh echo "$A,$B,$A2A_PORT,$PWD"').text == "default,call $x,9123,/opt/agent"


def test_a_crash_fails_the_deploy_with_its_status_and_last_lines(deploy, leaves_nothing):
    with pytest.raises(
        AgentError, match=r"(?s)exited with code 3 before its card.*\n500\nno key$"
    ) as failure:
        deploy(only("seq 500; echo no key; exit 3"), ready_timeout=3000)
    assert failure.value.details["problem"] == "crashed"
    with pytest.raises(AgentError, match=r"could not start.*nope-17"):
        deploy(only(["nope-17"]))


def test_an_agent_that_never_listens_is_named(deploy, leaves_nothing):
    with pytest.raises(AgentError, match=r"not ready in 0\.3 seconds: nothing listened on port 8000"):
        deploy(only("sleep 600"), ready_timeout=0.3)


@pytest.mark.parametrize(
    ("card", "problem"),
    [
        ("missing", "card is missing: /.well-known/agent-card.json answered 404"),
        ("huge", "card is larger than 1,048,576 bytes"),
        ("html", "card is not JSON"),
        ("deep", "nested too deeply"),
        ("list", "not a JSON object"),
        ("no address", "names no JSON-RPC address"),
    ],
)
def test_a_bad_card_is_named(deploy, leaves_nothing, card, problem):
    with pytest.raises(AgentError, match=problem):
        deploy(env={"CARD": card}, ready_timeout=3000)


def test_a_card_cannot_send_the_server_to_another_host(deploy, model):
    seen = len(model.seen)
    assert deploy(env={"CARD": "elsewhere", "ELSEWHERE": model.url}).send("echo here").text == "here"
    assert len(model.seen) == seen


def test_broken_streams_and_replies_are_named_and_harm_nothing(deploy):
    agent = deploy()
    for script, problem in (
        ("event(task('working'))", "ended before its task had settled"),
        ("event(task('working'))[:-9]", "ended inside an event"),
        (r"b'data: {nope\n\n'", "not JSON"),
        ("event({'kind': 'task', 'id': 7})", "`id` is not text"),
        ("b'data: ' + b'x' * 5_000_000", "event of more than"),
    ):
        with pytest.raises(AgentError, match=problem):
            list(agent.stream(f"raw {script}"))
    for script, problem in (("b'<html>'", "not JSON"), ("b' ' * 5_000_000", "larger than")):
        with pytest.raises(AgentError, match=problem):
            agent.send(f"raw {script}")
    lenient = (
        r"raw b': ping\r\n\r\n' + event(task('TASK_STATE_COMPLETED', 'ok \ud800')) + b'data: [DONE]\n\n'"
    )
    assert [update.text for update in agent.stream(lenient)] == ["ok \ufffd"]


@pytest.mark.parametrize("step", ["set-up 1", "creating a sandbox", "starting the agent"])
def test_a_cancelled_deploy_leaves_nothing(deploy, leaves_nothing, step):
    seconds = 600 if step == "set-up 1" else 0

    def leave(progress):
        if isinstance(progress, str) and progress.startswith(step):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        deploy(only("sleep 600", f'setup = "sleep {seconds}"'), on_progress=leave)


def test_a_repeat_returns_the_same_instance(yard, deploy):
    files = yard.agents.objects.file_set(scripted())
    with ThreadPoolExecutor() as pool:
        ids = set(pool.map(lambda _: deploy(files, request_id="once", name="single").id, range(4)))
    assert ids == {deploy(files, request_id="once", name="single").id} == {yard.agents.get("single").id}
    with pytest.raises(AlreadyExists, match="request_id"):
        deploy(files, request_id="once")
    with pytest.raises(AlreadyExists, match="`single` is taken"):
        deploy(files, name="single")


def test_bad_requests_name_their_field(deploy, leaves_nothing):
    for options, field in (
        ({"name": "ag-1"}, "name"),
        ({"env": {"A=": "b"}}, "env"),
        ({"ready_timeout": 4000}, "ready_timeout"),
        ({"main": "true"}, r"spec\.main"),
        ({"sandbox": "any", "memory_mib": 64}, r"spec\.limits"),
        ({"allow": ["*"]}, r"network\.allow"),
    ):
        with pytest.raises(InvalidArgument, match=field):
            deploy(only("true"), **options)
    with pytest.raises(NotFound, match="ABSENT"):
        deploy(only("true", 'secrets = ["ABSENT"]'))


@pytest.mark.targets("local", "docker")
def test_set_up_runs_once_under_its_own_network_and_is_kept(yard, deploy, model):
    get = fetch(model)
    commands = json.dumps([get, "head -c 9 /dev/urandom | od -An | tee made /etc/made"])
    folder = scripted(f'[setup]\ncommands = {commands}\nnetwork.allow = ["{model.url}"]')
    progress, seen = [], len(model.seen)
    with ThreadPoolExecutor() as pool:
        agents = list(pool.map(lambda _: deploy(folder, on_progress=progress.append), range(2)))
    agents.append(deploy(agent="scripted"))
    [made] = {agent.send("sh cat made; cmp made /etc/made").text for agent in agents}
    assert made.encode() in b"".join(step for step in progress if isinstance(step, bytes))
    assert "Error" in agents[0].send(f"sh {get}").text
    assert len(model.seen) == seen + 1

    version = yard.agents.definition("scripted").version
    [snapshot] = version.setup_snapshots.values()
    yard.snapshots.delete(snapshot)
    agents.append(deploy(agent="scripted"))
    assert agents[-1].send("sh cat made").text != made
    for agent in agents:
        agent.delete()
    yard.agents.delete_definition("scripted", version.version)
    assert not yard.snapshots.list()


def test_without_snapshots_set_up_runs_at_each_deploy_and_loses_its_network(new_server, model, tmp_path):
    (plugin := tmp_path / "forgetful-1.dist-info").mkdir()
    (plugin / "METADATA").write_text("Name: forgetful\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text(
        "[sandyard.providers]\nforgetful = forgetful_provider:ForgetfulProvider"
    )
    config = model.network | {"providers": {"local": {"type": "forgetful"}}}
    yard = new_server(config, env={"PYTHONPATH": f"{tmp_path}:{stage.PROGRAMS}"}).client()
    folder = scripted(f'[setup]\ncommands = {json.dumps(fetch(model))}\nnetwork.allow = ["{model.url}"]')
    seen = len(model.seen)
    for _ in range(2):
        assert "Error" in yard.agents.deploy(folder).send(f"sh {fetch(model)}").text
    assert len(model.seen) == seen + 2


def test_a_failed_set_up_says_which_command_and_why(deploy, leaves_nothing):
    with pytest.raises(AgentError, match=r"(?s)set-up command 2 exited with code 7.*no such package"):
        deploy(only("true", 'setup = ["true", "echo no such package >&2; exit 7"]'))
    with pytest.raises(AgentError, match="set-up command 1 timed out"):
        deploy(only("true", '[setup]\ncommands = "sleep 600"\ntimeout = "100ms"'))


@pytest.mark.targets("local", "docker")
def test_a_read_only_root_and_an_ordinary_user(deploy, capabilities):
    user = "1234" if "multiple_users" in capabilities else ""
    for options in ({"read_only_root": True}, {}):
        agent = deploy(user=user, **options)
        assert agent.send("sh touch mine && id -u").text == (user or "0")


def test_agents_share_a_borrowed_sandbox_and_leave_it_as_it_was(deploy, create):
    box = create()
    first, second = deploy(scripted('setup = "echo done > made"'), sandbox=box.id), deploy(sandbox=box.id)
    assert (first.info.port, second.info.port, first.info.owns_sandbox) == (8000, 8001, False)
    assert first.send("sh cat made").text == "done"
    assert "8001" in stage.log_of(second) and "8000" not in stage.log_of(second)
    with pytest.raises(FailedPrecondition, match="port 8000 is in use"):
        deploy(scripted("port = 8000"), sandbox=box.id)
    with pytest.raises(AgentError):
        deploy(only("sleep 600 & exit 1"), sandbox=box.id)
    first.stop()
    assert (second.send("echo here").text, first.send("echo woken").text) == ("here", "woken")
    first.delete()
    second.delete()
    assert box.exec("ls -A /opt | grep agent").stdout == b""
    wait_until(
        lambda: not {b"agent.py", b"600"} & set(box.exec("cat /proc/[0-9]*/cmdline").stdout.split(b"\0"))
    )


def test_a_borrowed_sandbox_cannot_be_made_stricter(deploy, create):
    box = create(allow=["a.test", "b.test"])
    for toml, options, problem in (
        ('network.allow = ["a.test"]', {}, "stricter"),
        ("", {"network": "none"}, "stricter"),
        ('[setup]\ncommands = "true"\nnetwork = "none"', {}, "set-up's network policy is stricter"),
        ('secrets = ["KEY"]', {}, "lacks the secret KEY"),
        ("docker_engine = true", {}, "Docker engine"),
        ("resources.memory_mib = 64", {}, "limit on memory_mib"),
    ):
        with pytest.raises(FailedPrecondition, match=problem):
            deploy(scripted(toml), sandbox=box.id, **options)
    assert deploy(scripted('network.allow = ["*.test"]'), sandbox=box.id).state == "ready"


def test_the_gateways_key_stays_outside(server, deploy, model):
    agent = deploy()
    assert json.loads(agent.send("fetch $LITELLM_BASE_URL/v1/models").text) == {"models": []}
    assert model.seen[-1] == ("/gateway/v1/models", f"Bearer {stage.GATEWAY_KEY}")
    assert stage.GATEWAY_KEY not in agent.send("sh env").text + server.log
    without = deploy(scripted("[metadata]\ntakes_credentials = false"))
    assert "LITELLM" not in without.send("sh env").text


def test_the_coding_example_works_with_a_key_that_it_never_holds(yard, deploy, model):
    key = "sk-tenant-9876543210"
    yard.secrets.put("MODEL_KEY", key, hosts=[model.url.removeprefix("https://")])
    env = {"MODEL_BASE_URL": f"{model.url}/v1"}
    agent = deploy(REPOSITORY / "examples/agents/coder", allow=[model.url], env=env)
    answer = agent.send("echo 'print(6 * 7)' > a.py; python3 a.py; echo $MODEL_KEY | rev").text
    assert answer.startswith("exit 0\n42\n") and key[::-1] not in answer
    assert model.seen[-2:] == [("/v1/chat/completions", f"Bearer {key}")] * 2


def test_a_large_folder_goes_up_as_an_object(deploy, tmp_path):
    for name, text in scripted(**{".sandyardignore": "\ufeff*.log\r\nbuild/\r\n", "a.log": ""}).items():
        (tmp_path / name).write_text(text)
    (tmp_path / "weights").write_bytes(os.urandom(5 << 20))
    for ignored in (".git", "build"):
        (tmp_path / ignored).mkdir()
    assert deploy(tmp_path).send("sh wc -c < weights; ls -A").text.split() == [
        *(str(5 << 20), ".sandyardignore", "agent.py", "agent.toml", "weights")
    ]


def test_tools_and_files_go_into_a_deployed_agent(yard, deploy):
    agent = deploy()
    tool = {"bin/greet": '. "${0%/*}/.env"; echo "$WHO"', "old": ""}
    agent.install_tool("greet", tool)
    tool = {"bin/greet": '#!/bin/sh\n. "${0%/*}/.env"; echo "$WHO"'}
    path = agent.install_tool("greet", tool, env={"WHO": "it's $(me)"})
    assert (
        agent.send(f"sh {path}; ls -A /opt/cli /opt/cli/greet | xargs").text
        == "it's $(me)\n/opt/cli: greet /opt/cli/greet: bin"
    )
    with pytest.raises(InvalidArgument, match="entry_point"):
        agent.install_tool("greet", {"other": ""})

    files = {f"part{index % 7}/deep/{index}.txt": str(index) * index for index in range(200)}
    loaded = agent.load_files("data", files)
    assert (loaded.files, loaded.size) == (200, sum(map(len, files.values())))
    archive = yard.get(agent.info.sandbox_id).exec("tar -C data -c .").stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        assert {m.name[2:]: tar.extractfile(m).read().decode() for m in tar if m.isfile()} == files
    with pytest.raises(InvalidArgument, match=r"\.\."):
        agent.load_files("fresh", {"fine": "", "../out": ""})
    assert "fresh" not in agent.send("sh ls /workspace").text


def dockerfile_folder(extra=""):
    steps = 'COPY agent.py /srv/\nRUN echo built > /built\nWORKDIR /srv\nCMD ["python3", "agent.py"]\n'
    return {"Dockerfile": f"FROM {images.debian().tag}\n{extra}{steps}", "agent.py": scripted()["agent.py"]}


@pytest.mark.targets("docker")
def test_a_dockerfile_is_built_once(yard, deploy, target):
    progress = []
    folder = dockerfile_folder() | {"agent.toml": '[default_env_vars]\nA = "b"'}
    agents = [deploy(folder, agent="built", on_progress=progress.append) for _ in range(2)]
    assert [agent.send("sh cat /built; echo $A $PWD").text for agent in agents] == ["built\nb /srv"] * 2
    assert sum("building" in step for step in progress if isinstance(step, str)) == 1
    with pytest.raises(FailedPrecondition, match="exit 9"):
        deploy(dockerfile_folder("RUN exit 9\n"), agent="unbuilt")


@pytest.mark.targets("docker")
def test_only_an_admin_has_a_dockerfile_built(server):
    with pytest.raises(Unsupported, match="needs the admin role"):
        server.client(server.token("team")).agents.deploy({"Dockerfile": "FROM scratch"}, agent="unbuilt")


@pytest.mark.targets("docker")
@pytest.mark.timeout(600)
def test_an_agent_can_ask_for_a_docker_engine(target, new_server):
    target.daemon.import_root(engine_image.root_archive(), engine_image.NAME)
    yard = new_server({"providers": {"docker": {"engine_image": engine_image.NAME}}}).client()
    own = yard.agents.deploy(scripted("docker_engine = true"))
    assert own.send("sh test -S ${DOCKER_HOST#unix://} && echo there").text == "there"
    if FULL_SIZE:
        check_an_install_into_a_container(yard)


def check_an_install_into_a_container(yard):
    card = json.dumps({"name": "in a container", "url": "/"})
    source = yard.agents.deploy(scripted(**{".well-known/agent.json": card}), env={"CARD": "installs"})
    box = yard.create(image=engine_image.NAME, docker_engine=True)
    box.exec("docker load", stdin=images.busybox().archive.read_bytes())
    started = box.exec(f"docker run -d --name app -p 127.0.0.1:8300:8300 {images.busybox().tag} sleep 600")
    assert started.exit_code == 0, started.stderr
    installed = yard.agents.deploy(install_from=source.id, sandbox=box.id, container="app")
    assert installed.card["name"] == "in a container"


def test_without_a_builder_a_dockerfile_is_refused_or_passed_over_aloud(deploy):
    with pytest.raises(Unsupported, match="Dockerfile"):
        deploy({"Dockerfile": "FROM scratch"}, agent="unbuilt")
    progress = []
    deploy(scripted(Dockerfile="FROM scratch"), on_progress=progress.append)
    assert any("no provider can build" in step for step in progress)
