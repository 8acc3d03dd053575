"""Each way of installing gives a Sandyard that does the main job outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from harness import REPOSITORY, require

pytestmark = pytest.mark.xdist_group("packaging")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=550, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def uv(*arguments):
    return run(sys.executable, "-m", "uv", "--quiet", *arguments)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    uv("venv", "--python", sys.executable, folder)
    return folder


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The wheel is built from the sdist, as an index's would be."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--python", sys.executable, "--out-dir", folder, REPOSITORY)
    return folder


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_an_installed_sandyard_runs_a_command_and_an_agent(form, environment, dist, tmp_path):
    if form == "git":
        require("git")
        if not (REPOSITORY / ".git").exists():
            pytest.skip("needs a git checkout")
        source = f"git+file://{REPOSITORY}"
    else:
        (source,) = dist.glob("*.whl" if form == "wheel" else "*.tar.gz")
    uv("pip", "install", "--python", environment, "--reinstall-package", "sandyard", source)

    shutil.copytree(REPOSITORY / "examples", tmp_path / "examples")
    options = {"cwd": tmp_path, "env": {"PATH": os.defpath, "HOME": str(tmp_path)}}
    assert (
        run(environment / "bin/sandyard", "run", "--", "python3", "-c", "print(6 * 7)", **options) == "42\n"
    )
    assert "agent" in run(environment / "bin/python", "examples/demo.py", **options).lower()
