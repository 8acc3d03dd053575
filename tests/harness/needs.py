"""Skips that say what is missing. CI counts each as a failure."""

import os
import shutil

import pytest

#: Where `.ci/run` puts programs from conda-forge, and where daemons live.
_MORE_PATHS = ["/opt/sandyard-tools/bin", "/usr/sbin", "/sbin"]


def require(program):
    """Returns the program's path."""
    path = shutil.which(program, path=os.pathsep.join([os.environ.get("PATH", ""), *_MORE_PATHS]))
    if path is None:
        pytest.skip(f"needs {program}, which .ci/run installs")
    return path


def require_root(why="to start daemons and namespaces of its own"):
    if os.geteuid() != 0:
        pytest.skip(f"needs root, {why}")
