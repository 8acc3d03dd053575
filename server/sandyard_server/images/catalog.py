"""Which images exist, and their names: in memory, with one file each on disk.

A record is its own file so that removing an image needs no free space. Its modification time is the
image's last use.
"""

import asyncio
import json
import os
import re
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import structlog
from google.protobuf import json_format

from sandyard.errors import FailedPrecondition, InvalidArgument
from sandyard.v1.sandbox_pb2 import ImageConfig
from sandyard_server.durable import sync_file_system, sync_folder
from sandyard_server.images.layers import Layer, Layers, disk_errors

log = structlog.get_logger()

_FORMAT = 1
_ID = re.compile(r"(?:sha256:)?([0-9a-f]{12,64})")


@dataclass(eq=False)
class Image:
    config: ImageConfig
    #: Lowest first.
    parts: list[Layer]
    #: Folders in the order of overlayfs's `lowerdir`: top first.
    layers: tuple[Path, ...]
    created: float
    used: float
    names: set[str] = field(default_factory=set)
    holders: set[str] = field(default_factory=set)

    @property
    def id(self) -> str:
        return self.config.digest

    @property
    def size(self) -> int:
        return sum(layer.size for layer in set(self.parts))


class Catalog:
    """Changes that await must be made one at a time."""

    def __init__(self, folder: Path, layers: Layers) -> None:
        self.folder = folder
        self.by_id: dict[str, Image] = {}
        self.by_name: dict[str, Image] = {}
        self._layers = layers

    def load(self) -> None:
        """Blocks. A record that is damaged or lacks a layer is dropped, so the image is pulled again."""
        folders = set(os.listdir(self._layers.folder))
        found = []
        for path in self.folder.iterdir():
            try:
                saved, image = self._read(path)
                if path != self._path(image) or not folders.issuperset(x.folder for x in image.parts):
                    raise ValueError("it is half written, or a layer is missing")
                found.append((saved, image))
            except (ValueError, KeyError, TypeError, json_format.ParseError) as error:
                log.warning("dropping an image's record", file=path.name, error=str(error))
                path.unlink()
        # A crash while a name moved leaves it in two records.
        for _, image in sorted(found, key=lambda pair: pair[0]):
            self._enter(image, set(image.names))
        self._layers.adopt((layer for _, image in found for layer in image.parts), folders)

    def find_id(self, text: str, field: str) -> Image | None:
        if not (match := _ID.fullmatch(text)):
            return None
        prefix = f"sha256:{match[1]}"
        found = [image for image_id, image in self.by_id.items() if image_id.startswith(prefix)]
        if len(found) > 1:
            raise InvalidArgument.at(field, "is the start of several images' ids")
        return found[0] if found else None

    async def add(self, config: ImageConfig, parts: list[Layer], names: list[str]) -> Image:
        """The layers must be pinned. On return the image survives a power cut."""
        now = time.time()
        image = self.by_id.get(config.digest) or self._make(config, parts, now, now)
        image.used = now
        is_new = image.id not in self.by_id
        if is_new or not image.names.issuperset(names):
            if is_new:
                await asyncio.to_thread(_sync_file_system, self._layers.folder)
            await self._save(image, image.names.union(names))
            for loser in self._enter(image, set(names)):
                await self._save(loser, loser.names)
        return image

    async def remove_name(self, image: Image, name: str) -> None:
        await self._save(image, image.names - {name})
        image.names.remove(name)
        del self.by_name[name]

    async def remove(self, image: Image) -> int:
        """Takes the image out of sight before it awaits. Returns the bytes that a sweep now frees."""
        del self.by_id[image.id]
        for name in image.names:
            del self.by_name[name]
        with disk_errors():
            await asyncio.to_thread(self._delete_record, image)
        return self._layers.unpin(layer.diff_id for layer in image.parts)

    async def save_use_times(self) -> None:
        now = time.time()
        times = {self._path(image): now if image.holders else image.used for image in self.by_id.values()}

        def save() -> None:
            for path, used in times.items():
                with suppress(OSError):
                    os.utime(path, (used, used))

        await asyncio.to_thread(save)

    def _enter(self, image: Image, names: set[str]) -> set[Image]:
        """Returns the images that lost a name to it."""
        if image.id not in self.by_id:
            self.by_id[image.id] = image
            self._layers.pin(layer.diff_id for layer in image.parts)
        losers = {self.by_name[name] for name in names if name in self.by_name} - {image}
        for loser in losers:
            loser.names -= names
        image.names |= names
        self.by_name.update(dict.fromkeys(names, image))
        return losers

    def _make(self, config: ImageConfig, parts: list[Layer], created: float, used: float) -> Image:
        visible = []
        # Overlayfs refuses a folder that is given twice, and the upper copy of a layer hides the lower.
        for layer in dict.fromkeys(reversed(parts)):
            visible.append(self._layers.path(layer))
            if layer.hides_lower:
                break
        return Image(config, parts, tuple(visible), created, used)

    def _path(self, image: Image) -> Path:
        return self.folder / f"{image.id.removeprefix('sha256:')}.json"

    def _read(self, path: Path) -> tuple[float, Image]:
        record = json.loads(path.read_bytes())
        if record["format"] > _FORMAT:
            raise FailedPrecondition(f"a newer Sandyard wrote {path}; upgrade this one")
        config = json_format.ParseDict(record["config"], ImageConfig())
        parts = [Layer(**layer) for layer in record["layers"]]
        image = self._make(config, parts, record["created"], path.stat().st_mtime)
        image.names = set(record["names"])
        return record["saved"], image

    async def _save(self, image: Image, names: set[str]) -> None:
        record = {
            "format": _FORMAT,
            "names": sorted(names),
            "config": json_format.MessageToDict(image.config),
            "layers": [asdict(layer) for layer in image.parts],
            "created": image.created,
            "saved": time.time(),
        }
        with disk_errors():
            await asyncio.to_thread(self._write_record, self._path(image), json.dumps(record).encode())

    def _write_record(self, path: Path, content: bytes) -> None:
        partial = path.with_suffix(".partial")
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.rename(path)
        finally:
            partial.unlink(missing_ok=True)
        sync_folder(self.folder)

    def _delete_record(self, image: Image) -> None:
        self._path(image).unlink(missing_ok=True)
        sync_folder(self.folder)


def _sync_file_system(folder: Path) -> None:
    with disk_errors():
        sync_file_system(folder)
