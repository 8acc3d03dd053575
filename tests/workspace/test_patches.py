"""V4A patches."""

import json
import random
import subprocess

import pytest

from harness import FULL_SIZE, environment
from sandyard import AlreadyExists, FailedPrecondition, FileNotFound, InvalidArgument, PermissionDenied
from sandyard.v1.file_service_pb2 import PATCH_ACTION_ADD, ApplyPatchRequest, PatchOperation
from sandyard_conformance.probes import shell
from sandyard_server.workspace.patch import diff
from sandyard_server.workspace.patch.envelope import operations

REFERENCE = """
import json, sys
from agents import apply_diff

def outcome(text, diff, mode):
    try:
        return apply_diff(text, diff, mode)
    except ValueError:
        return None

json.dump([outcome(*case) for case in json.load(sys.stdin)], sys.stdout)
"""
WORDS = ["", "x", "x ", "  x", "y", "def f():", "def g():", "\treturn", "é", "-", "+z", "@@"]


def generated_case(rng):
    """Mostly hunks that were cut from the text, with the slips that models make."""
    lines = rng.choices(WORDS, k=rng.randrange(12))
    text = rng.choice(["\n", "\n", "\r\n"]).join(lines + [""] * rng.randrange(2))
    creating, body, position = rng.random() < 0.1, [], 0
    for _ in range(0 if creating else rng.randint(1, 3)):
        body += [
            rng.choice(["@@", "@@", "@@ " + rng.choice(WORDS)]) for _ in range(rng.choice([0, 1, 1, 1, 1, 2]))
        ]
        position += rng.randrange(3)
        for line in lines[position : (position := position + rng.randrange(4))]:
            line = rng.choice([line] * 8 + [line.strip(), line + " ", rng.choice(WORDS)])
            body.append(rng.choice([" " + line, "-" + line, (" " + line).rstrip()]))
            body += ["+" + rng.choice(WORDS)] * (rng.random() < 0.3)
        body += ["+" + word for word in rng.choices(WORDS, k=rng.randrange(2))]
        body += ["*** End of File"] * (rng.random() < 0.15 and body[-1:] not in ([], ["*** End of File"]))
    body += ["+" + word for word in rng.choices(WORDS, k=4 * creating)] + ["stray"] * (rng.random() < 0.03)
    patch = rng.choice(["\n", "\n", "\r\n"]).join(body + [""] * rng.randrange(2))
    return text, patch, "create" if creating else "default"


def outcome(text, patch, mode):
    try:
        return diff.created(patch) if mode == "create" else diff.updated(text, patch).text
    except (diff.Malformed, diff.Mismatch):
        return None


def test_results_are_those_of_the_openai_agents_sdk():
    rng = random.Random(4)
    cases = [generated_case(rng) for _ in range(300_000 if FULL_SIZE else 20_000)]
    python = environment("openai-agents") / "bin" / "python"
    reference = subprocess.run(
        [python, "-c", REFERENCE], input=json.dumps(cases).encode(), capture_output=True, check=True
    )
    expected = json.loads(reference.stdout)
    assert 0.2 < expected.count(None) / len(cases) < 0.8
    assert [(case, wanted) for case, wanted in zip(cases, expected, strict=True) if outcome(*case) != wanted][
        :3
    ] == []


def test_a_byte_order_mark_is_kept_and_does_not_hide_the_first_line():
    assert diff.updated("\ufeffa\r\nb\r\n", "@@\n-a\n+c\n").text == "\ufeffc\r\nb\r\n"


def test_a_search_that_takes_too_long_is_given_up():
    with pytest.raises(diff.Mismatch, match="too long"):
        diff.updated("x\n" * 1000, "@@\n x\n-y\n", deadline=0)


def envelope(*lines):
    return "\n".join(["*** Begin Patch", *lines, "*** End Patch"])


def test_any_patch_is_read_or_refused_with_a_cause():
    headers = [f"*** {verb} File:{path}" for verb in ("Add", "Update", "Delete") for path in (" a", " b\r")]
    odd = ["*** Add File:", "*** Move to: c", "*** Move to:", "*** End of File", "*** End Patch", "***", "\0"]
    lines = [*headers, *odd, *["@@", "@@ x", " x", "-x", "+y", "", " ", "-", "\r", "\ufeff"] * 3]
    rng, outcomes = random.Random(9), set()
    for _ in range(50_000 if FULL_SIZE else 3000):
        patch = envelope(rng.choice(headers + odd), *rng.choices(lines, k=rng.randrange(6)))
        try:
            for _, operation in operations(ApplyPatchRequest(patch=patch)):
                assert operation.action and operation.path in ("a", "b")
                if operation.action == PATCH_ACTION_ADD:
                    diff.created(operation.diff)
                else:
                    diff.updated(rng.choice(["", "x", "x\n", "\ufeffx\r\n\r\nx"]), operation.diff)
            outcomes.add(None)
        except (InvalidArgument, diff.Malformed, diff.Mismatch) as error:
            outcomes.add(type(error))
    assert outcomes == {None, InvalidArgument, diff.Malformed, diff.Mismatch}


def state(box):
    return shell(box, "find . -type f -exec stat -c '%n %a %y' {} + -exec cat {} + ; find . | sort")


def test_fuzz_is_reported_and_can_be_refused(box):
    box.write_file("a", b"if a:\n    go\n\xe9 \nend\n")
    patch = envelope("*** Update File: a", "@@", "-go", "+stop")
    with pytest.raises(FailedPrecondition, match=r"fuzz 100.*indentation"):
        box.apply_patch(patch, max_fuzz=1)
    (file,) = box.apply_patch(patch, dry_run=True).files
    assert (file.fuzz, list(file.notes)) == (100, ["hunk 1 matched at line 2 only with indentation ignored"])
    assert b"go" in box.read_file("a")
    assert box.apply_patch(patch.replace("\n", "\r\n")).fuzz == 100
    assert box.read_file("a") == b"if a:\nstop\n\xe9 \nend\n"


def test_operations_build_on_each_other_and_a_move_keeps_the_mode(box):
    box.write_file("tool", "one\n", mode=0o750)
    box.apply_patch(
        [
            PatchOperation(
                action="PATCH_ACTION_UPDATE", path="tool", diff="-one\n+two\n", move_to="bin/tool"
            ),
            PatchOperation(action="PATCH_ACTION_UPDATE", path="./bin/tool", diff="-two\n+three\n"),
            PatchOperation(action="PATCH_ACTION_ADD", path="tool", diff="+new\n"),
        ]
    )
    assert (box.read_file("bin/tool"), box.stat("bin/tool").mode, box.read_file("tool")) == (
        b"three\n",
        0o750,
        b"new",
    )


def test_a_patch_that_is_refused_changes_nothing(box):
    shell(box, "echo a > a; echo b > b; echo c > c; mkdir folder; ln -s a alias")
    before = state(box)
    good = ["*** Update File: a", "@@", "-a", "+A", "*** Delete File: b", "*** Add File: new/deep/d", "+d"]
    for error, pattern, last in [
        (FailedPrecondition, "match 'c'.*'q'", ["*** Update File: c", "@@", "-q"]),
        (FileNotFound, "absent", ["*** Delete File: absent"]),
        (FileNotFound, "already", ["*** Update File: b", "@@", "+x"]),
        (AlreadyExists, "/c", ["*** Add File: c", "+x"]),
        (AlreadyExists, "/a", ["*** Update File: c", "*** Move to: a"]),
        (FailedPrecondition, "folder", ["*** Delete File: folder"]),
        (InvalidArgument, "'c'.*'oops'", ["*** Update File: c", "@@", "oops"]),
        # These two fail only once the earlier operations have been carried out.
        (FailedPrecondition, "changed", ["*** Update File: alias", "@@", "+x"]),
        (FailedPrecondition, "new/deep/d", ["*** Add File: new/deep/d/below", "+x"]),
    ]:
        with pytest.raises(error, match=pattern):
            box.apply_patch(envelope(*good, *last))
        assert state(box) == before
    for patch in ("--- a/a\n+++ b/a\n", "*** Begin Patch\n*** Delete File: a", envelope(), envelope("words")):
        with pytest.raises(InvalidArgument, match="patch"):
            box.apply_patch(patch)


@pytest.mark.needs("multiple_users")
def test_a_patch_has_only_its_users_rights(create):
    box = create(user="1234")
    box.write_file("mine", "a\n")
    box.write_file("theirs", "a\n", owner="0")
    with pytest.raises(PermissionDenied, match="theirs"):
        box.apply_patch(envelope("*** Update File: mine", "-a", "+b", "*** Update File: theirs", "-a", "+b"))
    assert box.read_file("mine") == b"a\n"
