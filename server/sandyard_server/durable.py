"""Making new files outlast a crash."""

import ctypes
import os
from pathlib import Path


def sync_folder(folder: Path) -> None:
    """Blocks. A file's own sync does not store its name; this does, and its renaming or removal."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_file_system(folder: Path) -> None:
    """Blocks. On Linux, one call in place of an fsync for each of many files."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(descriptor)
