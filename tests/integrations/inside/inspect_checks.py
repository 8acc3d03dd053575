import asyncio
import os
import subprocess
import sys

import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import (
    OutputLimitExceededError,
    SandboxEnvironmentSpec,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandbox,
)
from inspect_ai.util._sandbox import self_check

from sandyard import Client, InvalidArgument, SandyardError, Unsupported
from sandyard.integrations.inspect_ai import SandboxSettings, SandyardEnvironment
from sandyard.integrations.inspect_ai._config import read_config

SETTINGS = SandboxSettings(image=os.environ["IMAGE"])
# Root may read and write anything, so these checks need a sandbox with another user.
NOT_FOR_ROOT = [
    "test_read_file_not_allowed",
    "test_write_binary_file_without_permissions",
    "test_write_text_file_without_permissions",
]


async def start(**more):
    settings = SETTINGS.model_copy(update=more)
    return (await SandyardEnvironment.sample_init("checks", settings, {}))["default"]


async def finish(environment):
    await SandyardEnvironment.sample_cleanup("checks", None, {"default": environment}, False)


@pytest.fixture(scope="module")
def outcomes():
    """Several checks mostly sleep, so a few sandboxes share them out."""
    waiting = sorted(
        set(self_check.__all__) - set(NOT_FOR_ROOT), key=lambda name: ("timeout" not in name, name)
    )
    found = {}

    async def work(names, **more):
        environment = await start(**more)
        while names:
            name = names.pop(0)
            (found[name],) = await asyncio.gather(
                getattr(self_check, name)(environment), return_exceptions=True
            )
        await finish(environment)

    async def everything():
        await asyncio.gather(work(list(NOT_FOR_ROOT), user="nobody"), *(work(waiting) for _ in range(3)))

    asyncio.run(everything())
    return found


@pytest.mark.parametrize("name", self_check.__all__)
def test_self_check(outcomes, name):
    if outcomes[name]:
        raise outcomes[name]


def model(messages, tools, tool_choice, config):
    if messages[-1].role == "user":
        output = ModelOutput.for_tool_call("mock", "bash", {"command": "tr a-z A-Z <in.txt | tee out.txt"})
    else:
        output = ModelOutput.from_content("mock", messages[-1].text)
    # Without this, the mock downloads a tokenizer.
    output.usage = ModelUsage(input_tokens=1, output_tokens=1, total_tokens=2)
    return output


@scorer(metrics=[accuracy()])
def wrote_the_target():
    async def score(state, target):
        return Score(value=await sandbox().read_file("out.txt") == target.text == state.output.completion)

    return score


def evaluate(spec, tmp_path, **options):
    samples = [
        Sample(
            "Shout.", target=word.upper() + "!", files={"in.txt": word}, setup="#!/bin/sh\nprintf ! >>in.txt"
        )
        for word in ("one", "two", "three")
    ]
    task = Task(samples, solver=[use_tools(bash()), generate()], scorer=wrote_the_target(), sandbox=spec)
    (log,) = eval(
        task, model=get_model("mockllm/model", custom_outputs=model), log_dir=str(tmp_path), **options
    )
    return log


def test_an_evaluation_scores_and_leaves_nothing(tmp_path):
    log = evaluate(SandboxEnvironmentSpec("sandyard", SETTINGS), tmp_path)
    assert log.status == "success", log.error
    assert log.results.scores[0].metrics["accuracy"].value == 1
    assert read_eval_log(log.location).eval.sandbox.config == SETTINGS
    assert Client().list({"framework": "inspect-ai"}) == []


def test_a_compose_file_serves_and_kept_sandboxes_can_be_cleaned_up(tmp_path):
    (compose := tmp_path / "compose.yaml").write_text(
        f"services:\n  default:\n    image: {SETTINGS.image}\n    x-local: true\n    init: true\n"
        "    command: tail -f /dev/null\n    network_mode: none\n    working_dir: /srv\n"
        "    environment: [PRICE=$$5]\n"
    )
    log = evaluate(("sandyard", str(compose)), tmp_path, sandbox_cleanup=False, limit=1)
    assert log.results.scores[0].metrics["accuracy"].value == 1
    yard = Client()
    (kept,) = yard.list({"framework": "inspect-ai"})
    assert kept.exec("echo $PRICE; cat /srv/out.txt").stdout == b"$5\nONE!"
    with yard.create() as bystander:
        # A new process finds the provider through its entry point alone.
        subprocess.run(
            [os.path.dirname(sys.executable) + "/inspect", "sandbox", "cleanup", "sandyard"], check=True
        )
        assert [box.id for box in yard.list()] == [bystander.id]


def test_failures_become_the_errors_that_inspect_shows_the_model():
    async def scenario():
        environment = await start()
        assert (await environment.exec(["absent"])).returncode == 127
        assert "/absent" in (await environment.exec(["ls"], cwd="/absent")).stderr
        assert "the limit is" in (await environment.exec(["echo", "x" * 200_000])).stderr
        with pytest.raises(ValueError, match="embedded null byte"):
            await environment.exec(["echo", "\0"])
        with pytest.raises(OutputLimitExceededError):
            await environment.exec(["head", "-c", "11M", "/dev/zero"])
        with pytest.raises(SandboxUserUnsupportedError):
            await environment.read_file("/etc/passwd", user="absent")
        assert environment.box.id in (await environment.connection()).command
        await finish(environment)
        with pytest.raises(SandboxUnavailableError):
            await environment.exec(["true"])

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("name", "text", "error", "words"),
    [
        ("sandyard.toml", "memory = 5", InvalidArgument, "memory: is not a known key"),
        ("sandyard.toml", 'allow = "a.test"', InvalidArgument, "allow"),
        ("sandyard.yaml", "cpus: many", InvalidArgument, "cpus"),
        ("sandyard.yaml", "[", SandyardError, "sandyard.yaml"),
        ("Dockerfile", "FROM scratch", Unsupported, "builds no images"),
        ("compose.yaml", "services: {a: {image: x}, b: {image: y}}", Unsupported, "one service"),
        ("compose.yaml", "services: {a: {image: x, cap_drop: [ALL]}}", Unsupported, "cap_drop"),
        ("compose.yaml", "services: {a: {image: '${X}'}}", Unsupported, "variables"),
        ("compose.yaml", "services: {a: {image: x, environment: [KEY]}}", Unsupported, "KEY"),
        ("compose.yaml", "services: {a: {image: x, mem_limit: lots}}", InvalidArgument, "mem_limit"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, name, text, error, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(error, match=words):
        read_config(str(tmp_path / name))


def test_config_files_give_typed_settings(tmp_path):
    (own := tmp_path / "sandyard.yaml").write_text("cpus: 0.5\nmemory_mib: 64\nallow: [a.test]")
    assert read_config(str(own)) == SandboxSettings(cpus=0.5, memory_mib=64, allow=["a.test"])
    (compose := tmp_path / "compose.yaml").write_text("services: {a: {image: x, mem_limit: 0.5gb, cpus: 2}}")
    settings = read_config(str(compose))
    assert (settings.memory_mib, settings.cpus, settings.network) == (512, 2, "open")
