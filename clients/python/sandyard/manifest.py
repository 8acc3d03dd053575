"""Builds manifests, mounts and path policies from files, dictionaries and short forms."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from sandyard import _documents
from sandyard._packing import Packer, Upload
from sandyard.errors import InvalidArgument
from sandyard.v1.workspace_pb2 import Manifest, Mount, PathPolicy, Workspace

__all__ = ["Prepared", "Upload", "mount", "parse_mount", "path_policy", "prepare", "workspace"]

#: In decimal these are valid, but far more likely to be octal digits typed as a number.
_AMBIGUOUS_MODES = (400, 440, 444, 500)
_SHORT_FORMS = ((str, "text"), (bytes, "data"), (Path, "local"))


@dataclass
class Prepared:
    """A manifest that is ready to send. Close it to free its temporary files."""

    message: Manifest
    uploads: list[Upload]

    def close(self) -> None:
        for upload in self.uploads:
            upload.file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def prepare(source: Manifest | Mapping[str, Any] | str | os.PathLike[str]) -> Prepared:
    """Reads a manifest and packs its local files, which blocks. Raises InvalidArgument.

    `local` paths in a file start at its folder, and must lie under that or the working folder.
    """
    builder = _Builder()
    try:
        if isinstance(source, Manifest):
            builder.message.CopyFrom(source)
        elif isinstance(source, Mapping):
            builder.read(source, None)
        else:
            path = Path(source).expanduser()
            builder.read(_documents.table(str(path), _documents.read(path)), path.absolute().parent)
        return Prepared(builder.message, builder.packer.finish(builder.message))
    except BaseException:
        builder.packer.close()
        raise


def mount(source: Mount | Mapping[str, Any] | str) -> Mount:
    if isinstance(source, str):
        return parse_mount(source)
    message = Mount()
    _documents.fill(message, "mount", source)
    return message


def parse_mount(text: str) -> Mount:
    """Reads `HOST_PATH:TARGET`, `workspace:NAME:TARGET` or `volume:NAME:TARGET`, each with `:ro` or `:rw`."""
    parts, message = text.split(":"), Mount()
    if len(parts) > 2 and parts[-1] in ("ro", "rw"):
        message.read_only = parts.pop() == "ro"
    match parts:
        case ["workspace", name, target] if name and target:
            message.workspace = _documents.text("mount", name)
        case ["volume", name, target] if name and target:
            message.volume.name = _documents.text("mount", name)
        case [host_path, target] if host_path and target:
            message.host_path = _documents.text("mount", os.path.abspath(os.path.expanduser(host_path)))
        case _:
            raise InvalidArgument.at(
                "mount",
                f"{text!r} must be HOST_PATH:TARGET, workspace:NAME:TARGET or volume:NAME:TARGET, "
                "with :ro or :rw at the end if wanted",
            )
    message.path = _documents.text("mount", target)
    return message


def workspace(source: Workspace | Mapping[str, Any] | str) -> Workspace:
    """A string is the name of a named workspace."""
    message = Workspace()
    _documents.fill(message, "workspace", {"name": source} if isinstance(source, str) else source)
    return message


def path_policy(source: PathPolicy | Mapping[str, str]) -> PathPolicy:
    """Reads `{"/tmp": "rw", "/etc": "ro"}`. An empty one confines file calls to the workspace."""
    if isinstance(source, PathPolicy):
        return source
    message = PathPolicy()
    for path, access in _documents.table("path_policy", source).items():
        if access not in ("ro", "rw"):
            raise InvalidArgument.at(f"path_policy[{path}]", 'must be "ro" or "rw"')
        message.grants.add(path=_documents.text("path_policy", path), writable=access == "rw")
    return message


class _Builder:
    def __init__(self) -> None:
        self.message = Manifest()
        self.packer = Packer()

    def read(self, source: Mapping[str, Any], folder: Path | None) -> None:
        document = dict(source)
        if str(document.pop("version", 1)) != "1":
            raise InvalidArgument.at("manifest.version", "must be 1, the only format that this client knows")
        entries = document.pop("entries", None) or []
        for key in ("users", "groups"):
            accounts = _documents.items(f"manifest.{key}", document.get(key) or [])
            document[key] = [{"name": item} if isinstance(item, str) else item for item in accounts]
        _documents.fill(self.message, "manifest", document, also=["version"])
        if isinstance(entries, Mapping):
            for path, entry in entries.items():
                where = f"manifest.entries[{path}]"
                if isinstance(entry, str | bytes | Path):
                    entry = {next(key for kind, key in _SHORT_FORMS if isinstance(entry, kind)): entry}
                self._add(where, {"path": path} | _documents.table(where, entry), folder)
        else:
            for index, entry in enumerate(_documents.items("manifest.entries", entries)):
                where = f"manifest.entries[{index}]"
                self._add(where, _documents.table(where, entry), folder)

    def _add(self, where: str, document: dict[Any, Any], folder: Path | None) -> None:
        entry = self.message.entries.add()
        local, exclude = document.pop("local", None), document.pop("exclude", None)
        if document.get("mode") is not None:
            document["mode"] = _mode(f"{where}.mode", document["mode"])
        if isinstance(document.get("git"), str):
            document["git"] = {"url": document["git"]}
        if not isinstance(document.get("directory", {}), Mapping):
            document["directory"] = (
                {} if _documents.flag(f"{where}.directory", document["directory"]) else None
            )
        _documents.fill(entry, where, document, also=["local", "exclude"])
        source = entry.WhichOneof("source")
        if not entry.path:
            raise InvalidArgument.at(f"{where}.path", "is required; `.` is the workspace itself")
        if local is None and source is None:
            raise InvalidArgument.at(where, "needs one of text, data, directory, symlink, local and git")
        if local is not None and source is not None:
            raise InvalidArgument.at(where, f"has both `{source}` and `local`; keep one")
        if local is None and exclude is not None:
            raise InvalidArgument.at(f"{where}.exclude", "goes only with `local`")
        if local is not None:
            patterns = [
                _documents.text(f"{where}.exclude", item)
                for item in _documents.items(f"{where}.exclude", exclude or [])
            ]
            self.packer.add_local(
                f"{where}.local", entry, _located(f"{where}.local", local, folder), patterns
            )


def _located(where: str, local: object, folder: Path | None) -> Path:
    text = _documents.text(where, local)
    if not text or "\0" in text:
        raise InvalidArgument.at(where, "must name a file or folder")
    path = Path(os.path.realpath(os.path.join(folder or "", os.path.expanduser(text))))
    # A manifest that came with a repository must not be able to send `~/.ssh` to a sandbox.
    if folder is not None and not any(path.is_relative_to(root.resolve()) for root in (folder, Path.cwd())):
        raise InvalidArgument.at(
            where, f"{path} lies outside both the manifest's folder and the working folder"
        )
    if not (os.path.isdir(path) or os.path.isfile(path)):
        raise InvalidArgument.at(where, f"there is no file or folder at {path}")
    return path


def _mode(where: str, value: object) -> int:
    if isinstance(value, str) and re.fullmatch(r"(0o?)?[0-7]{3,4}", value):
        return int(value, 8)
    if type(value) is int and 0 <= value <= 0o777 and value not in _AMBIGUOUS_MODES:
        return value
    raise InvalidArgument.at(where, 'must be octal digits in quotes, such as "644" or "0755"')
