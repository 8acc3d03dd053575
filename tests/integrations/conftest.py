"""The frameworks are not installed here. The checks in `inside/` run in their environments."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import CACHE, environment, images, require
from sandyard_conformance.online import internet, site  # noqa: F401

INSIDE = Path(__file__).parent / "inside"
QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OTEL_SDK_DISABLED": "true",
    "INSPECT_DISPLAY": "none",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}


@pytest.fixture(scope="session")
def online_server(target, internet, _once):  # noqa: F811
    """It has the tests' internet, and lets sandboxes mount this Python and its environments."""

    def make(stack):
        (environments := CACHE / "environments").mkdir(parents=True, exist_ok=True)
        mountable = {"workspace": {"host_roots": [sys.base_prefix, environments]}}
        return stack.enter_context(target.new_server(internet.config() | mountable))

    return _once((target, "integrations"), make)


@pytest.fixture
def check_inside(tmp_path):
    """Runs a file of checks against a server. They get no key, proxy or home of this user's."""

    def run(name, file, server, *arguments, **variables):
        python = environment(name, with_sandyard=True) / "bin/python"
        options = ["-c", os.devnull, "--noconftest", "-p", "anyio", "-p", "no:cacheprovider", "--tb=short"]
        own = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "SANDYARD_ADDRESS": server.address}
        done = subprocess.run(
            [
                python,
                "-m",
                "pytest",
                *options,
                f"--basetemp={tmp_path}/t",
                "--durations=4",
                INSIDE / file,
                *arguments,
            ],
            cwd=tmp_path,
            env=QUIET | own | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
        print(done.stdout[-20_000:])
        assert done.returncode == 0
        assert "skipped" not in done.stdout.splitlines()[-1]

    return run


@pytest.fixture
def image(target, online_server):
    """The name of a Debian image that can make accounts, on the server that has the tests' internet."""
    built = _debian_with_accounts()
    target.add_image(online_server, built.archive, built.tag)
    return built.tag


@functools.cache
def _debian_with_accounts():
    require("adduser")
    base = images.debian()
    listing = ["dpkg", "--listfiles", "adduser", "passwd", "libsemanage2", "libsepol2"]
    names = subprocess.run(listing, capture_output=True, text=True, check=True).stdout.split()
    wanted = ("/usr/bin/", "/usr/sbin/", "/usr/lib/", "/usr/share/perl5/", "/etc/pam.d/", "/etc/adduser")
    paths = {Path(name).parent.resolve() / Path(name).name for name in names if os.path.isfile(name)}
    members = [
        images.file(str(path)[1:], path.read_bytes(), mode=path.stat().st_mode & 0o777)
        for path in sorted(paths)
        if str(path).startswith(wanted)
    ]
    return images.derive(base, "sandyard.test/accounts:1", *members)
