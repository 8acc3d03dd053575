"""Tells a file's media type from its first bytes, and then its name."""

import codecs
import mimetypes
import posixpath
import re

HEAD = 2048

_SIGNATURES = [
    (re.compile(pattern, re.DOTALL), media_type)
    for pattern, media_type in (
        (rb"\x89PNG\r\n\x1a\n", "image/png"),
        (rb"\xff\xd8\xff", "image/jpeg"),
        (rb"GIF8[79]a", "image/gif"),
        (rb"RIFF....WEBP", "image/webp"),
        (rb"RIFF....WAVE", "audio/wav"),
        (rb"BM....\0\0\0\0", "image/bmp"),
        (rb"II\*\0|MM\0\*", "image/tiff"),
        (rb"....ftypavi[fs]", "image/avif"),
        (rb"....ftyphei[cx]", "image/heic"),
        (rb"%PDF-", "application/pdf"),
        (rb"\x1f\x8b\x08", "application/gzip"),
        (rb".{257}ustar(\0|  \0)", "application/x-tar"),
    )
]
_PROVEN_BY_CONTENT = {media_type for _, media_type in _SIGNATURES}
_SVG = re.compile(
    r"\ufeff?\s*(<\?[^>]*>\s*|<!--(?:(?!-->).)*-->\s*|<!DOCTYPE svg[^>]*>\s*)*<svg[\s>]", re.DOTALL
)
# A fixed table, so that the answer does not depend on the server's host.
_TEXT = {
    ".css": "text/css",
    ".csv": "text/csv",
    ".htm": "text/html",
    ".html": "text/html",
    ".js": "text/javascript",
    ".json": "application/json",
    ".md": "text/markdown",
    ".py": "text/x-python",
    ".svg": "image/svg+xml",
    ".toml": "application/toml",
    ".tsv": "text/tab-separated-values",
    ".xml": "application/xml",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
}


def media_type(path: bytes, head: bytes) -> str:
    for signature, found in _SIGNATURES:
        if signature.match(head):
            return found
    suffix = posixpath.splitext(path)[1].decode(errors="replace").lower()
    if (text := _as_text(head[:HEAD])) is not None:
        return "image/svg+xml" if _SVG.match(text) else _TEXT.get(suffix, "text/plain")
    named = mimetypes.types_map.get(suffix)
    if named and named not in _PROVEN_BY_CONTENT:
        return named
    return "application/zip" if head.startswith(b"PK\x03\x04") else "application/octet-stream"


def _as_text(head: bytes) -> str | None:
    try:
        return None if b"\0" in head else codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return None
