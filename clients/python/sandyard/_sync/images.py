# Generated from ../_async/images.py by `make generate`. Do not edit.
"""The OCI images that the server keeps."""

from __future__ import annotations

import builtins
from contextlib import closing

from sandyard._fields import Seconds, build, duration
from sandyard._paths import LocalPath
from sandyard._sources import Progress
from sandyard._sync.primitives import Source
from sandyard._sync.transport import Transport
from sandyard._sync.upload import Upload
from sandyard.errors import Unavailable
from sandyard.v1 import image_service_pb2 as service
from sandyard.v1 import image_service_pb2_grpc as stubs


class Images:
    """`provider` says whose images are meant. None means the first that keeps them in the server."""

    def __init__(self, rpc: Transport) -> None:
        self._rpc = rpc
        self._stub: stubs.ImageServiceStub = rpc.stub(stubs.ImageServiceStub)

    def pull(
        self, reference: str, *, provider: str | None = None, progress: Progress | None = None
    ) -> service.Image:
        request = build(service.PullImageRequest, reference=reference, provider=provider)
        image = None
        with closing(self._rpc.stream(self._stub.PullImage, request, resumable=False)) as replies:
            for reply in replies:
                if reply.HasField("image"):
                    image = reply.image
                elif progress and reply.HasField("progress"):
                    progress(reply.progress.done_bytes, reply.progress.total_bytes)
        if image is None:
            raise Unavailable(f"the pull of {reference} ended with no result")
        return image

    def load(
        self,
        archive: LocalPath | Source,
        *,
        name: str | None = None,
        provider: str | None = None,
        progress: Progress | None = None,
    ) -> builtins.list[service.Image]:
        """Adds the images in a `docker save` or OCI archive: its path, or its content."""
        header = build(service.LoadImageRequest.Header, name=name, provider=provider)
        request = service.LoadImageRequest(header=header)
        upload = Upload(self._rpc, self._stub.LoadImage, request, progress=progress)
        return list((upload.send_archive(archive)).loaded.images)

    def list(self, *, provider: str | None = None) -> builtins.list[service.Image]:
        request = build(service.ListImagesRequest, provider=provider, page_size=1000)
        return [image for page in self._rpc.pages(self._stub.ListImages, request) for image in page.images]

    def remove(self, reference: str, *, provider: str | None = None) -> service.RemoveImageResponse:
        """Removes a name, and the image with its last one. An image in use is refused."""
        request = build(service.RemoveImageRequest, reference=reference, provider=provider)
        return self._rpc.call(self._stub.RemoveImage, request, repeatable=False)

    def prune(
        self, *, unused_for: Seconds | None = None, provider: str | None = None
    ) -> service.PruneImagesResponse:
        request = build(
            service.PruneImagesRequest, unused_for=duration(unused_for, "unused_for"), provider=provider
        )
        return self._rpc.call(self._stub.PruneImages, request, repeatable=False)
