"""Projects outside the checkout that use the TypeScript and Go packages, installed as their READMEs say."""

import json
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import REPOSITORY, require
from harness.docs import code_blocks

NPM_FLAGS = ["--prefer-offline", "--no-audit", "--no-fund", "--ignore-scripts"]


@dataclass
class Project:
    driver: list
    example: list

    def drive(self, mode, argument, on_pause=None, **settings):
        """Returns what the driver reported. Each setting is a SANDYARD_ variable.

        `on_pause` is a generator function: the driver goes on when it yields.
        """
        reports = {}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([*self.driver, mode, argument], env=_environment(settings), **pipes) as driver:
            try:
                for key, value in map(json.loads, driver.stdout):
                    if key != "pause":
                        reports[key] = value
                        continue
                    for _ in on_pause(value):
                        print(file=driver.stdin, flush=True)
                assert driver.wait(60) == 0, reports
            finally:
                driver.kill()
        return reports

    def run_example(self, **settings):
        return _run(*self.example, env=_environment(settings))


def _environment(settings):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("SANDYARD_")}
    return inherited | {f"SANDYARD_{name.upper()}": str(value) for name, value in settings.items()}


def _run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=280, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _typescript(folder):
    node, npm = require("node"), require("npm")
    source, project = folder / "source", folder / "project"
    shutil.copytree(
        REPOSITORY / "clients/typescript", source, ignore=shutil.ignore_patterns("node_modules", "dist")
    )
    # Only the compiler comes from the checkout. Unpacking it anew would double the time.
    _run(require("make"), "clients/typescript/node_modules/.package-lock.json", cwd=REPOSITORY)
    (source / "node_modules").symlink_to(REPOSITORY / "clients/typescript/node_modules")
    _run(npm, "pack", cwd=source)
    project.mkdir()
    (project / "package.json").write_text('{"type": "module"}')
    _run(npm, "install", *NPM_FLAGS, *source.glob("*.tgz"), cwd=project)
    shutil.copy(source / "test/driver.ts", project)
    (project / "example.ts").write_text(code_blocks("clients/typescript/README.md", "ts")[0])
    flags = ["--strict", "--skipLibCheck", "--target", "es2022", "--module", "nodenext", "--lib", "es2022"]
    flags += ["--typeRoots", source / "node_modules/@types", "--types", "node"]
    _run(source / "node_modules/.bin/tsc", *flags, "driver.ts", "example.ts", cwd=project)
    return Project([node, project / "driver.js"], [node, project / "example.js"])


def _go(folder):
    go, module = require("go"), REPOSITORY / "clients/go"
    shutil.copytree(module / "internal/driver", folder / "driver")
    (folder / "example").mkdir()
    (folder / "example/main.go").write_text(code_blocks("clients/go/README.md", "go")[0])
    _run(go, "mod", "init", "user.invalid/project", cwd=folder)
    _run(go, "mod", "edit", "-replace", f"sandyard.invalid/go={module}", cwd=folder)
    # With the sums at hand, a warm cache needs no checksum database.
    shutil.copy(module / "go.sum", folder)
    _run(go, "mod", "tidy", cwd=folder)
    _run(go, "build", "-ldflags=-s", "-o", "bin/", "./...", cwd=folder)
    return Project([folder / "bin/driver"], [folder / "bin/example"])


@pytest.fixture(params=["typescript", "go"])
def language(request):
    return request.param


@pytest.fixture
def project(language, _once):
    def make(stack):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="yard-client-")))
        return {"typescript": _typescript, "go": _go}[language](folder)

    return _once(("client project", language), make)
