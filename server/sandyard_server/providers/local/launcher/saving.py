"""Saves a sandbox's files as a layer and a workspace."""

import os

from . import linux, trees, users
from .plan import Setup


def save(setup: Setup, data: str, layer: str, seed: str, merged: list[str], exclude: list[str]) -> list[str]:
    """Makes `layer`, and `seed` for the workspace, with no more rights than the sandbox's root.

    The layers in `merged`, topmost first, become part of the new one. Returns what was skipped.
    """
    for path in (layer, seed):
        os.mkdir(path, 0o755)
        os.chown(path, *setup["owner"])
    paths = (f"{data}/upper", f"{data}/workspace", layer, seed, *reversed(merged))
    upper, workspace, new_layer, new_workspace, *older = (os.open(path, os.O_DIRECTORY) for path in paths)
    if setup["owner"] != (0, 0):
        linux.setns(users.new_namespace(setup["uid_map"], setup["gid_map"]))
        users.become_root()
        # A change of user clears it.
        linux.die_with_parent()

    copier = trees.Copier(frozenset(exclude))
    for each in older:
        copier.copy(each, new_layer, share=True)
    copier.copy(upper, new_layer)
    if "/workspace" not in exclude:
        copier.copy(workspace, new_workspace, "/workspace")
    return copier.skipped
