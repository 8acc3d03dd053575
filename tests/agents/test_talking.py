"""The typed calls behave the same on every version of A2A, against the real SDKs."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import FULL_SIZE, wait_until
from harness.stage import open_gate
from sandyard import AgentError, AlreadyExists, DeadlineExceeded, InvalidArgument, NotFound
from sandyard.v1.agent_message_pb2 import AgentPart

PROTOCOLS = {"a2a-0.2": "0.2", "a2a-0.3": "0.3", "a2a-1": "1.0", "javascript": "1.0"}


@pytest.fixture(params=PROTOCOLS)
def agent(request, shared):
    agent = shared(request.param)
    assert agent.info.protocol == PROTOCOLS[request.param]
    return agent


def start_gated(agent):
    """Starts a task that stays open, and drops its stream."""
    name = uuid.uuid4().hex
    updates = agent.stream(f"gate {name}")
    halfway = next(update for update in updates if update.text == "halfway")
    updates.close()
    return name, halfway.task_id


def test_text_data_and_files_come_back_unchanged(agent):
    data = {"count": 3, "nested": {"list": [1.5, None, "é"]}}
    file = AgentPart(file=bytes(range(256)), filename="a b.bin", media_type="application/octet-stream")
    link = AgentPart(url="https://files.test/x", media_type="image/png")
    answer = agent.send("héllo\n", data, file, link, context_id="chat-1")
    assert (answer.state, answer.context_id, answer.text, answer.data) == (
        "completed",
        "chat-1",
        "héllo\n",
        [data],
    )
    assert [(p.file, p.url, p.filename, p.media_type) for p in answer.parts[2:]] == [
        (p.file, p.url, p.filename, p.media_type) for p in (file, link)
    ]
    assert agent.task(answer.task_id).parts == answer.parts
    assert not agent.task(answer.task_id, history_length=0).task.history


def test_a_stream_carries_the_answer_and_ends_with_the_final_state(agent):
    updates = list(agent.stream("hello"))
    assert "".join(update.text for update in updates) == "hello"
    assert updates[-1].state == "completed"


def test_an_answer_without_a_task(agent):
    assert [(each.kind, each.text) for each in (agent.send("plain"), *agent.stream("plain"))] == [
        ("message", "no task was needed")
    ] * 2


def test_a_failed_task_is_a_result(agent):
    answer = agent.send("fail")
    assert (answer.state, answer.text) == ("failed", "it broke")


@pytest.mark.parametrize("streamed", [False, True])
def test_a_task_waits_for_input_and_goes_on(agent, streamed):
    def say(text, **options):
        return list(agent.stream(text, **options))[-1] if streamed else agent.send(text, **options)

    question = say("ask")
    assert (question.state, question.text) == ("input_required", "which one?")
    assert say("the second", task_id=question.task_id, context_id=question.context_id).state == "completed"
    assert agent.task(question.task_id).text == "the second"


def test_a_dropped_stream_leaves_its_task_to_attach_to(yard, agent):
    name, task_id = start_gated(agent)
    updates = agent.attach(task_id)
    assert next(updates).state == "working"
    open_gate(yard, agent, name)
    last = list(updates)[-1]
    assert (last.state, last.text) == ("completed", "finished")
    assert [update.text for update in agent.attach(task_id)] == ["finished"]


def test_cancel_is_safe_to_repeat_and_refuses_a_finished_task(agent):
    _, task_id = start_gated(agent)
    assert [agent.cancel(task_id).state for _ in range(2)] == ["canceled"] * 2
    with pytest.raises(AgentError, match="already ended as completed"):
        agent.cancel(agent.send("hello").task_id)
    for call in (agent.cancel, agent.task, lambda task_id: list(agent.attach(task_id))):
        with pytest.raises(NotFound):
            call("unknown")


def test_a_send_can_return_before_its_task_has_ended(yard, agent):
    name = uuid.uuid4().hex
    early = agent.send(f"gate {name}", wait=False)
    assert early.state in ("submitted", "working")
    open_gate(yard, agent, name)
    wait_until(lambda: agent.task(early.task_id).text == "finished")


def test_validate_passes(agent):
    report = agent.validate()
    assert [(check.name, check.result) for check in report.checks] == [
        (name, check.RESULT_PASSED)
        for name, check in zip(("card", "message", "get task", "stream"), report.checks, strict=True)
    ], report


@pytest.mark.targets("local", "docker")
def test_long_silences_break_nothing_and_a_real_timeout_is_named(shared):
    agent, (before, after) = shared("a2a-0.3"), (12, 70) if FULL_SIZE else (0.3, 1.2)
    with ThreadPoolExecutor() as pool:
        blocking = pool.submit(agent.send, f"slow {before} {after}")
        with pytest.raises(DeadlineExceeded, match=r"timed out after 0\.1 seconds"):
            agent.send(f"slow {before} {after}", timeout=0.1)
        dropped = agent.stream(f"slow {before} {after}")
        task_id = next(dropped).task_id
        dropped.close()
        texts = [update.text for update in agent.stream(f"slow {before} {after}") if update.text]
    assert (texts, blocking.result().text) == (["halfway", "finished"], "finished")
    wait_until(lambda: agent.task(task_id).state == "completed")


def test_an_agent_that_cannot_stream_is_polled(yard, deploy):
    agent = deploy(env={"CARD": "polled"})
    updates = agent.stream("gate polled")
    assert next(updates).text == "halfway"
    open_gate(yard, agent, "polled")
    assert [(update.state, update.text) for update in updates] == [("completed", "finished")]


def test_a_message_id_is_never_sent_twice(deploy):
    agent = deploy()
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda _: agent.send("echo once", message_id="m1"), range(4)))
    answers += agent.stream("echo once", message_id="m1")
    assert {(answer.task_id, answer.text) for answer in answers} == {("t0", "once")}
    assert agent.send("calls").text == "2"
    with pytest.raises(AlreadyExists, match=r"message\.id"):
        agent.send("echo twice", message_id="m1")


def test_bad_messages_name_their_field(deploy):
    agent, deep = deploy(), {}
    for _ in range(26):
        deep = {"a": deep}
    for parts, options, field in (
        ((), {}, r"message\.parts"),
        ((AgentPart(),), {}, r"message\.parts\[0\]"),
        ((AgentPart(data={"number_value": 1}),), {}, "must be an object"),
        ((deep,), {}, "nested"),
        (("x" * (3 << 20),), {}, "size in bytes"),
        (("x",), {"context_id": "c" * 257}, r"message\.context_id"),
        (("x",), {"timeout": 0}, "timeout"),
    ):
        with pytest.raises(InvalidArgument, match=field):
            agent.send(*parts, **options)
    assert agent.send("calls").text == "1"
