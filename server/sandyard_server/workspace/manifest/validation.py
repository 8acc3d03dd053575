"""Checks a manifest, and makes its paths canonical."""

import re

from sandyard.errors import InvalidArgument
from sandyard.v1.workspace_pb2 import GitSource, Manifest, ManifestEntry
from sandyard_server import checks
from sandyard_server.secrets.catalog import check_name as check_secret_name
from sandyard_server.workspace import names, remotes
from sandyard_server.workspace.files import checked_mode

MAX_EPHEMERAL_PATHS = 256

_ACCOUNT = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,31}")
#: What `git check-ref-format` refuses, and anything that git would read as an option or a refspec.
_BAD_REF = re.compile(r"[\x00-\x20\x7f~^:?*\[\\]|^[-+/.]|\.\.|@\{|//|/\.|[/.]$|\.lock$")
_MAX_ID = 2**31 - 1


def check(manifest: Manifest) -> None:
    checks.count("manifest.entries", manifest.entries, 10_000)
    for index, entry in enumerate(manifest.entries):
        _check_entry(f"manifest.entries[{index}]", entry)
    ephemeral = [entry for entry in manifest.entries if entry.ephemeral]
    checks.count("manifest.entries", ephemeral, MAX_EPHEMERAL_PATHS, "ephemeral entries")
    checks.count(
        "manifest.entries", [entry for entry in manifest.entries if entry.git.url], 64, "git entries"
    )
    checks.environment("manifest.env", manifest.env)
    checks.environment("manifest.ephemeral_env", manifest.ephemeral_env)
    if both := set(manifest.env) & set(manifest.ephemeral_env):
        raise InvalidArgument.at("manifest.ephemeral_env", f"{min(both)[:64]} is in `env` too")
    checks.count("manifest.users", manifest.users, 256)
    checks.count("manifest.groups", manifest.groups, 256)
    for index, user in enumerate(manifest.users):
        field = f"manifest.users[{index}]"
        _check_account(field, user.name, "uid", user.uid, "groups", list(user.groups))
        for name, path in (("home", user.home), ("shell", user.shell)):
            if re.search(r"[\x00-\x1f:]", path):
                raise InvalidArgument.at(f"{field}.{name}", "must hold no colon or control character")
            if path:
                setattr(user, name, names.absolute(f"{field}.{name}", path))
    for index, group in enumerate(manifest.groups):
        _check_account(f"manifest.groups[{index}]", group.name, "gid", group.gid, "users", list(group.users))


def _check_entry(field: str, entry: ManifestEntry) -> None:
    entry.path = names.relative(f"{field}.path", entry.path).decode()
    checks.text(f"{field}.path", entry.path, 4000)
    checks.user(f"{field}.owner", entry.owner)
    checked_mode(f"{field}.mode", entry.mode)
    source = entry.WhichOneof("source")
    if source is None:
        raise InvalidArgument.at(field, "needs one of text, data, directory, symlink, archive and git")
    if entry.path == ".":
        if source in ("text", "data", "symlink") or entry.archive.single_file:
            raise InvalidArgument.at(f"{field}.path", "is the workspace itself, which must stay a folder")
        if entry.ephemeral:
            raise InvalidArgument.at(f"{field}.ephemeral", "cannot be set for the workspace itself")
    if source == "symlink":
        names.chosen(f"{field}.symlink", entry.symlink)
    elif source == "git":
        _check_git(f"{field}.git", entry.git)
    elif source == "archive" and not (
        entry.archive.tar or re.fullmatch(r"sha256:[0-9a-f]{64}", entry.archive.staged_id)
    ):
        raise InvalidArgument.at(f"{field}.archive", "needs `tar`, or a `staged_id` from StageArchive")


def _check_git(field: str, source: GitSource) -> None:
    _, source.url = remotes.parse_url(f"{field}.url", source.url)
    checks.text(f"{field}.ref", source.ref, 255)
    if _BAD_REF.search(source.ref):
        raise InvalidArgument.at(f"{field}.ref", "is not the name of a branch, tag or commit")
    if source.subpath:
        subpath = names.relative(f"{field}.subpath", source.subpath).decode()
        source.subpath = "" if subpath == "." else subpath
    checks.between(f"{field}.depth", source.depth, 0, 1_000_000)
    if source.secret:
        check_secret_name(f"{field}.secret", source.secret)
    checks.text(f"{field}.username", source.username, 256)
    if source.username and (not source.secret or ":" in source.username):
        raise InvalidArgument.at(f"{field}.username", "goes with `secret`, and must hold no colon")


def _check_account(
    field: str, name: str, id_field: str, number: int, list_field: str, others: list[str]
) -> None:
    checks.between(f"{field}.{id_field}", number, 0, _MAX_ID)
    checks.count(f"{field}.{list_field}", others, 256)
    for part, value in (("name", name), *((list_field, other) for other in others)):
        if not _ACCOUNT.fullmatch(value):
            raise InvalidArgument.at(
                f"{field}.{part}",
                "must be 1 to 32 letters, digits, '_', '.' and '-', starting with a letter or '_'",
            )
