"""One scenario, with the same results in Python, TypeScript and Go."""

import hashlib
import re

import pytest

import sandyard
from harness import REPOSITORY, wait_until

HELLO = REPOSITORY / "examples/agents/hello"
BIG = (b"0123456789\n" * 500_000)[:5_000_000]
EXPECTED = {
    "listed": 1,
    "shell": [3, "wörld 1\n", "oops\n"],
    "argv": [0, "$HOME; *", ""],
    "missing program": 127,
    "timeout": [137, True],
    "big input": hashlib.sha256(BIG).hexdigest(),
    "capped": ["0123", 7],
    "throw-away": [0, "once", ""],
    "conversation": [0, "one two", ""],
    "attached": [0, "two", ""],
    "big file": hashlib.sha256(BIG).hexdigest(),
    "size": 6,
    "entries": ["b", "big", "moved"],
    "upload refused": "ALREADY_EXISTS",
    "missing file": [True, True, "ENOENT"],
    "import refused": "INVALID_ARGUMENT",
    "copies": ["héllo", "héllo"],
    "stopped": "SANDBOX_NOT_RUNNING",
    "stale handle": [0, "héllo", ""],
    "bad field": "spec.name",
    "raw": True,
    "answer": "Hi You sent 2 words: two words",
    "updates": ["task", "artifact", "artifact", "status"],
}


def summary(result):
    return [result.exit_code, result.stdout_text, result.stderr_text]


def failure(call, *args, **options):
    with pytest.raises(sandyard.SandyardError) as caught:
        call(*args, **options)
    return caught.value


def commands(yard, box):
    yield "listed", len(yard.list({"driver": "python"}))
    yield "shell", summary(box.exec('echo "$WHO $N"; echo oops >&2; exit 3', env={"N": "1"}))
    yield "argv", summary(box.exec(["printf", "%s", "$HOME; *"]))
    yield "missing program", box.exec(["no-such-program"]).exit_code
    late = box.exec("sleep 600", timeout=0.1)
    yield "timeout", [late.exit_code, late.timed_out]
    yield "big input", hashlib.sha256(box.exec(["cat"], stdin=BIG).stdout).hexdigest()
    capped = box.exec("echo 0123456789", max_output_bytes=4)
    yield "capped", [capped.stdout_text, capped.stdout_dropped]
    yield "throw-away", summary(yard.run(["cat"], stdin="once"))
    cat = box.spawn(["cat"], keep_stdin_open=True)
    cat.write("one ")
    cat.write("two")
    cat.close_stdin()
    yield "conversation", summary(cat.wait())
    yield "attached", summary(box.attach(cat.id, stdout_offset=4).wait())


def files(box):
    box.write_file("a/big", BIG)
    box.write_file("a/small", "héllo")
    box.move("a/small", "a/moved")
    box.mkdir("a/b/c", parents=True)
    yield "big file", hashlib.sha256(box.read_file("a/big")).hexdigest()
    yield "size", box.stat("a/moved").size
    yield "entries", [entry.name for entry in box.list_dir("a")]
    yield "upload refused", failure(box.write_file, "a/big", BIG, exclusive=True).reason
    box.remove("a/big")
    error = failure(box.read_file, "a/big")
    kinds = [isinstance(error, kind) for kind in (sandyard.FileNotFound, sandyard.NotFound)]
    yield "missing file", [*kinds, error.details["errno"]]


def lifecycle(yard, box):
    saved = box.snapshot(scope="workspace")
    imported = yard.snapshots.load(b"".join(yard.snapshots.stream(saved.id)))
    yield "import refused", failure(yard.snapshots.load, BIG).reason
    with yard.create(snapshot=imported.id) as restored, box.fork()[0] as fork:
        yield "copies", [copy.read_file("a/moved").decode() for copy in (restored, fork)]
    for snapshot in (saved, imported):
        yard.snapshots.delete(snapshot.id)
    box.stop()
    yield "stopped", failure(box.exec, "true").reason
    yard.get(box.id).start()
    yield "stale handle", summary(box.exec("cat a/moved"))
    yield "bad field", failure(yard.create, name="no spaces").details["field"]
    yield "raw", "local" in [provider.name for provider in yard.providers()]


def talk(agent):
    yield "answer", re.sub(" from .*!", "", agent.send("two words").text)
    yield "updates", [update.kind for update in agent.stream("again")]


def test_python(yard):
    with (
        yard.create(env={"WHO": "wörld"}, labels={"driver": "python"}) as box,
        yard.agents.deploy(HELLO, env={"GREETING": "Hi"}) as agent,
    ):
        assert dict([*commands(yard, box), *files(box), *lifecycle(yard, box), *talk(agent)]) == EXPECTED


def test_the_others(project, server, yard):
    before = {box.id for box in yard.list()}
    assert project.drive("scenario", HELLO, address=server.address) == EXPECTED
    wait_until(lambda: {box.id for box in yard.list()} <= before, 30, "its sandboxes to go")


def test_the_readme_example_finds_the_local_server(project, language, server):
    expected = {"typescript": "0 hello\n1\n2\n3\nhello\n", "go": "0 hello world\n1\n2\n3\n"}
    assert project.run_example(state_dir=server.state_dir) == expected[language]
