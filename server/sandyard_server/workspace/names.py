"""File names, which are bytes to the kernel and text in most messages."""

from sandyard.errors import InvalidArgument
from sandyard.v1.file_pb2 import FileInfo
from sandyard_server import checks


def shown(name: bytes) -> str:
    """Quotes a name for an error message."""
    text = name.decode(errors="replace")
    return repr(text if len(text) <= 300 else f"{text[:150]}...{text[-150:]}")


def chosen(field: str, text: str, raw: bytes = b"", *, default: bytes | None = None) -> bytes:
    """Checks a path that comes in `field` or in its `raw_` twin."""
    if text and raw:
        raise InvalidArgument.at(field, f"set this or raw_{field}, not both")
    path = raw or text.encode()
    if raw:
        field = f"raw_{field}"
    if not path:
        if default is None:
            raise InvalidArgument.at(field, "is required")
        return default
    checks.count(field, path, checks.MAX_PATH, "bytes")
    if b"\0" in path:
        raise InvalidArgument.at(field, "holds a NUL byte")
    return path


def inside(path: bytes) -> bytes:
    """Tidies a path that must stay inside a folder, which itself is `.`. Raises ValueError with the cause."""
    if path.startswith(b"/"):
        raise ValueError("is absolute")
    if b"\0" in path:
        raise ValueError("holds a NUL byte")
    if len(path) > checks.MAX_PATH:
        raise ValueError(f"is longer than {checks.MAX_PATH:,} bytes")
    parts = [part for part in path.split(b"/") if part and part != b"."]
    if b".." in parts:
        raise ValueError("holds `..`")
    if len(path) > 255 and any(len(part) > 255 for part in parts):
        raise ValueError("has a part longer than 255 bytes")
    return b"/".join(parts) or b"."


def relative(field: str, text: str) -> bytes:
    """Checks a field that must name something inside a folder."""
    path = chosen(field, text)
    try:
        return inside(path)
    except ValueError as problem:
        raise InvalidArgument.at(field, f"{shown(path)} {problem}") from None


def absolute(field: str, text: str) -> str:
    """Checks and tidies an absolute path other than the root."""
    if not text.startswith("/"):
        raise InvalidArgument.at(field, "must be an absolute path")
    path = relative(field, text.lstrip("/") or ".")
    if path == b".":
        raise InvalidArgument.at(field, "must not be `/`")
    return "/" + path.decode()


def join(folder: bytes, path: bytes) -> bytes:
    if folder == b".":
        return path
    return folder if path == b"." else folder.rstrip(b"/") + b"/" + path


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")


def name_of(info: FileInfo) -> bytes:
    return info.raw_name or info.name.encode()


def target_of(info: FileInfo) -> bytes:
    return info.raw_link_target or info.link_target.encode()


def set_target(info: FileInfo, target: bytes) -> None:
    info.link_target = target.decode(errors="replace")
    if info.link_target.encode() != target:
        info.raw_link_target = target
