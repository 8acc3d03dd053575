"""The images of one provider: pulling, loading, holding and removing them."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from sandyard.errors import (
    FailedPrecondition,
    ImageError,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    SandyardError,
    Unavailable,
)
from sandyard.v1.image_service_pb2 import PullProgress
from sandyard.v1.sandbox_pb2 import PULL_POLICY_ALWAYS, PULL_POLICY_NEVER
from sandyard_server.images import archives
from sandyard_server.images.catalog import Catalog, Image
from sandyard_server.images.documents import Blueprint
from sandyard_server.images.installer import Installer
from sandyard_server.images.layers import Layers, MapIds
from sandyard_server.images.reference import DIGEST, Reference, parse
from sandyard_server.images.settings import ImageSettings
from sandyard_server.tasks import Tasks, wait_for_result

_MAX_PULLS = 256
_MAX_ACTIVE_PULLS = 16
_PROGRESS_SECONDS = 0.1
_REPORT_SECONDS = 2
_DAY = 86400


@dataclass
class _Pull:
    task: asyncio.Task[Image] = field(init=False)
    progress: PullProgress = field(default_factory=PullProgress)
    followers: int = 0


class ImageStore:
    """Holders live in memory only: after `open`, the owner holds again whatever it still uses."""

    def __init__(self, folder: Path, settings: ImageSettings, tasks: Tasks, map_ids: MapIds) -> None:
        self.folder = folder
        self.settings = settings
        self._tasks = tasks
        self._background: list[asyncio.Task[None]] = []
        self._layers = Layers(folder / "layers", map_ids)
        self._catalog = Catalog(folder / "records", self._layers)
        self._changing = asyncio.Lock()
        self._installer = Installer(
            self._layers, self._catalog, self._changing, self._tasks, settings.max_size
        )
        self._held: dict[str, Image] = {}
        self._pulls: dict[Reference, _Pull] = {}
        self._pull_slots = asyncio.Semaphore(_MAX_ACTIVE_PULLS)

    @property
    def is_open(self) -> bool:
        return bool(self._background)

    async def open(self) -> None:
        await asyncio.to_thread(self._load)
        period = min(600, max(1, self.settings.keep_unused_days * _DAY / 4 or 600))
        self._background = [
            self._tasks.spawn(self._layers.sweep(), "sweep layers"),
            self._tasks.every(period, self._tidy, "tidy images"),
        ]

    async def close(self) -> None:
        running = [*self._background, *(pull.task for pull in self._pulls.values())]
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        await self._catalog.save_use_times()

    async def acquire(
        self, reference: str, holder: str, pull_policy: int = 0, report: Callable[[str], None] | None = None
    ) -> Image:
        """Pulls if the policy says so, and holds. An image that is here costs no I/O."""
        is_id = DIGEST.fullmatch(reference)
        image = self.find(reference) if pull_policy != PULL_POLICY_ALWAYS or is_id else None
        if image is None and (pull_policy == PULL_POLICY_NEVER or is_id):
            why = "an id cannot be pulled" if is_id else "the pull policy is NEVER"
            raise ImageError(f"image {reference} is not on this server, and {why}", image=reference)
        # A prune may come between the end of the pull and this task's turn.
        while image is None or image.id not in self._catalog.by_id:
            image = await self._pull_and_report(reference, report or (lambda _: None))
        return self.hold(image.id, holder)

    def hold(self, image_id: str, holder: str) -> Image:
        """Keeps an image from removal. A holder has one image at a time."""
        if (image := self._catalog.by_id.get(image_id)) is None:
            raise NotFound(f"image {image_id} is no longer on this server")
        self.release(holder)
        self._held[holder] = image
        image.holders.add(holder)
        image.used = time.time()
        return image

    def release(self, holder: str) -> None:
        if image := self._held.pop(holder, None):
            image.holders.remove(holder)
            image.used = time.time()

    def find(self, reference: str, field: str = "image") -> Image | None:
        """By name, or else by id."""
        return self._catalog.by_name.get(str(self._parse(reference, field))) or self._catalog.find_id(
            reference, field
        )

    def all(self) -> list[Image]:
        return sorted(self._catalog.by_id.values(), key=lambda image: image.id)

    async def pull(self, text: str, field: str = "image") -> AsyncGenerator[PullProgress | Image, None]:
        """Yields progress, then the image. The work is shared, and ends when nobody follows it."""
        reference = self._parse(text, field)
        pull = self._pulls.get(reference)
        if pull is None or pull.task.done():
            if len(self._pulls) >= _MAX_PULLS:
                raise ResourceExhausted(f"{_MAX_PULLS} images are being pulled already; try again later")
            pull = self._pulls[reference] = _Pull()
            pull.task = self._tasks.spawn(self._download(reference, pull.progress), f"pull {reference}")
        pull.followers += 1
        try:
            shown = PullProgress()
            while not pull.task.done():
                await asyncio.wait([pull.task], timeout=_PROGRESS_SECONDS)
                if pull.progress != shown:
                    shown = PullProgress()
                    shown.CopyFrom(pull.progress)
                    yield shown
            with _failing_as(f"cannot pull {text}", image=text):
                image = await wait_for_result(pull.task)
            yield image
        finally:
            pull.followers -= 1
            if not pull.followers:
                pull.task.cancel()
                if self._pulls.get(reference) is pull:
                    del self._pulls[reference]

    async def load(self, chunks: AsyncIterable[bytes], name: str = "") -> list[Image]:
        """Adds an archive's images once `chunks` ends. If that raises, nothing has changed."""
        extra = self._parse(name, "name") if name else None
        if extra and extra.pinned:
            raise InvalidArgument.at("name", "must have a tag, not a digest")
        with _failing_as("cannot load the archive"):
            async with archives.receive(chunks, self.folder, self.settings.max_size) as archive:
                blueprints = await archive.blueprints(self.settings.default_registry)
                if extra:
                    blueprints = _named(blueprints, str(extra))
                return await self._installer.install(blueprints, PullProgress())

    async def remove(self, reference: str) -> tuple[str, int]:
        """Returns the image's id if it went, and the bytes freed."""
        return await self._tasks.run(self._remove(reference), "remove image")

    async def prune(self, unused_seconds: float = 0) -> tuple[list[str], int]:
        """Returns the ids of the images that went, and the bytes freed."""
        return await self._tasks.run(self._prune(unused_seconds), "prune images")

    def _load(self) -> None:
        for folder in (self.folder, self._layers.folder, self._catalog.folder):
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o711)
        self._catalog.load()

    def _parse(self, text: str, field: str) -> Reference:
        return parse(text, self.settings.default_registry, field)

    async def _pull_and_report(self, reference: str, report: Callable[[str], None]) -> Image:
        report(f"pulling {reference}")
        reported = time.monotonic()
        async with aclosing(self.pull(reference)) as events:
            while isinstance(event := await anext(events), PullProgress):
                if time.monotonic() - reported >= _REPORT_SECONDS:
                    reported = time.monotonic()
                    report(f"pulling {reference}: {event.done_bytes >> 20} of {event.total_bytes >> 20} MiB")
        report(f"pulled {reference}")
        return event

    async def _download(self, reference: Reference, progress: PullProgress) -> Image:
        # httpx is slow to import, and many servers never pull.
        from sandyard_server.images.registry import Repository

        seconds = self.settings.pull_timeout_seconds
        try:
            repository = Repository(reference, self.settings)
            async with asyncio.timeout(seconds), self._pull_slots, aclosing(repository):
                return (await self._installer.install([await repository.resolve()], progress))[0]
        except TimeoutError:
            raise Unavailable(f"it took longer than the server's limit of {seconds:g} seconds") from None

    async def _remove(self, reference: str) -> tuple[str, int]:
        async with self._changing:
            if (image := self.find(reference, "reference")) is None:
                raise NotFound(f"there is no image {reference}")
            name = str(self._parse(reference, "reference"))
            if name in image.names and any("@" not in other for other in image.names - {name}):
                await self._catalog.remove_name(image, name)
                return "", 0
            if image.holders:
                some = ", ".join(sorted(image.holders)[:5]) + (", ..." if len(image.holders) > 5 else "")
                raise FailedPrecondition(f"image {reference} is in use by {some}; delete those first")
            freed = await self._catalog.remove(image)
        await self._layers.sweep()
        return image.id, freed

    async def _prune(self, unused_seconds: float) -> tuple[list[str], int]:
        removed, freed = [], 0
        async with self._changing:
            for image in self.all():
                if not image.holders and (not unused_seconds or image.used <= time.time() - unused_seconds):
                    freed += await self._catalog.remove(image)
                    removed.append(image.id)
        await self._layers.sweep()
        return removed, freed

    async def _tidy(self) -> None:
        await self._catalog.save_use_times()
        if self.settings.keep_unused_days:
            await self._prune(self.settings.keep_unused_days * _DAY)
        await self._layers.sweep()


def _named(blueprints: list[Blueprint], name: str) -> list[Blueprint]:
    if (count := len({blueprint.config.digest for blueprint in blueprints})) > 1:
        raise InvalidArgument.at("name", f"needs an archive of one image, and this holds {count}")
    return [replace(blueprint, names=[*blueprint.names, name]) for blueprint in blueprints]


@contextmanager
def _failing_as(action: str, **details: str) -> Iterator[None]:
    try:
        yield
    except InvalidArgument:
        raise
    except SandyardError as error:
        kind = ImageError if isinstance(error, ImageError) else type(error)
        raise kind(f"{action}: {error}", **error.details | details) from error
