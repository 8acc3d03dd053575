"""OCI images, pulled or loaded, and unpacked into layers that overlayfs can mount."""

from sandyard_server.images.catalog import Image
from sandyard_server.images.settings import ImageSettings
from sandyard_server.images.store import ImageStore

__all__ = ["Image", "ImageSettings", "ImageStore"]
