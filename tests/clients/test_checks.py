"""The checks that `make lint` runs for the clients."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from harness import REPOSITORY, require


def test_a_change_that_breaks_the_newest_release_fails(tmp_path):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def run(*command, check=False):
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=check)

    def git(*args):
        run(require("git"), "-c", "user.name=test", "-c", "user.email=test@test.invalid", *args, check=True)

    def release(tag):
        git("add", ".")
        git("commit", "-m", tag)
        git("tag", tag)

    script = REPOSITORY / "scripts/check_breaking.sh"
    shutil.copytree(REPOSITORY / "protos", tmp_path / "protos")
    shutil.copy(REPOSITORY / "buf.yaml", tmp_path)
    proto = tmp_path / "protos/sandyard/v1/process.proto"
    original = proto.read_text()
    git("init")
    done = run(script)
    assert done.returncode == 0 and "no release" in done.stdout

    release("v0.9.0")
    proto.write_text(original.replace("message Heartbeat {}", "message Heartbeat { bool added = 1; }"))
    assert run(script).returncode == 0

    release("v0.10.0")
    proto.write_text(original)
    done = run(script)
    assert done.returncode != 0 and "v0.10.0" in done.stdout and '"added"' in done.stdout


def test_make_names_what_it_skips(tmp_path):
    targets = [f"{verb}-{language}" for verb in ("generate", "lint") for language in ("typescript", "go")]
    (tmp_path / "echo").symlink_to(require("echo"))
    command = [require("make"), "-f", "make/clients.mk", *targets]
    done = subprocess.run(
        command, cwd=REPOSITORY, env={"PATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert [line.partition(":")[0] for line in done.stdout.splitlines()] == [f"skipped {t}" for t in targets]


def test_the_lock_file_records_no_registry():
    assert '"resolved"' not in (REPOSITORY / "clients/typescript/package-lock.json").read_text()
