"""Making new files outlast a crash."""

import os
from pathlib import Path


def sync_folder(folder: Path) -> None:
    """Blocks. A file's own sync does not store its name; this does, and its renaming or removal."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
