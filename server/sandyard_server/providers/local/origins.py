"""What each sandbox and snapshot was made from, and so which shared folders are still needed."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from sandyard.errors import FailedPrecondition


@dataclass(frozen=True)
class Origin:
    #: Empty for the root with no image.
    image: str = ""
    #: Saved layers that lie on the image, topmost first, relative to the state folder.
    layers: list[str] = field(default_factory=list)
    #: Whether the sandbox writes to a disk image of its own.
    disk: bool = False
    version: int = 1

    def text(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def read(cls, file: Path) -> "Origin | None":
        """None if it was never written whole."""
        try:
            stored = json.loads(file.read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        if stored["version"] != 1:
            raise FailedPrecondition(f"a newer Sandyard wrote {file}; upgrade this one")
        return cls(**stored)


class Holds:
    """Counts who needs each folder. It is rebuilt from the origin files at each start of the server."""

    def __init__(self) -> None:
        self._by_holder: dict[str, set[str]] = {}
        self._counts = Counter[str]()

    def __contains__(self, path: str) -> bool:
        return path in self._counts

    def of(self, holder: str) -> set[str]:
        return self._by_holder.get(holder, set())

    def take(self, holder: str, paths: Iterable[str]) -> None:
        if new := set(paths) - self.of(holder):
            self._by_holder.setdefault(holder, set()).update(new)
            self._counts.update(new)

    def release(self, holder: str) -> list[str]:
        """Returns the folders that nobody needs any more."""
        paths = self._by_holder.pop(holder, set())
        self._counts.subtract(paths)
        unused = [path for path in paths if not self._counts[path]]
        for path in unused:
            del self._counts[path]
        return unused
