"""ImageService."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing

from sandyard.errors import InvalidArgument
from sandyard.v1 import image_service_pb2 as pb
from sandyard.v1.process_pb2 import Heartbeat
from sandyard_server import checks
from sandyard_server.caller import Caller, Role
from sandyard_server.images import Image, ImageStore
from sandyard_server.images.reference import DIGEST, shorten
from sandyard_server.rpc.handler import rpc
from sandyard_server.rpc.uploads import Upload

_PAGE_BYTES = 2 * checks.MIB


class ImageHandlers:
    def __init__(self, store_of: Callable[[str], ImageStore]) -> None:
        self._store_of = store_of

    @rpc(Role.NORMAL, heartbeat=pb.PullImageResponse(heartbeat=Heartbeat()))
    async def PullImage(
        self, request: pb.PullImageRequest, caller: Caller
    ) -> AsyncIterator[pb.PullImageResponse]:
        store = self._store_of(request.provider)
        async with aclosing(store.pull(request.reference, "reference")) as events:
            async for event in events:
                if isinstance(event, Image):
                    yield pb.PullImageResponse(image=_describe(store, event))
                else:
                    yield pb.PullImageResponse(progress=event)

    @rpc(Role.ADMIN, heartbeat=pb.LoadImageResponse(heartbeat=Heartbeat()))
    async def LoadImage(
        self, requests: AsyncIterator[pb.LoadImageRequest], caller: Caller
    ) -> AsyncIterator[pb.LoadImageResponse]:
        upload = Upload(requests)
        header = await upload.header()
        store = self._store_of(header.provider)

        async def load() -> pb.LoadImageResponse.Loaded:
            images = await store.load(upload.data(), header.name)
            return pb.LoadImageResponse.Loaded(images=[_describe(store, image) for image in images])

        async for reply in upload.replies(pb.LoadImageResponse, "loaded", load):
            yield reply

    @rpc(Role.READ_ONLY)
    async def ListImages(self, request: pb.ListImagesRequest, caller: Caller) -> pb.ListImagesResponse:
        store, size = self._store_of(request.provider), checks.page_size(request.page_size)
        if request.page_token and not DIGEST.fullmatch(request.page_token):
            raise InvalidArgument.at("page_token", "is not one that this server gave out")
        reply, room = pb.ListImagesResponse(), _PAGE_BYTES
        for image in store.all():
            if image.id < request.page_token:
                continue
            if len(reply.images) == size or room <= 0:
                reply.next_page_token = image.id
                break
            reply.images.append(_describe(store, image))
            room -= reply.images[-1].ByteSize()
        return reply

    @rpc(Role.ADMIN)
    async def RemoveImage(self, request: pb.RemoveImageRequest, caller: Caller) -> pb.RemoveImageResponse:
        removed, freed = await self._store_of(request.provider).remove(request.reference)
        return pb.RemoveImageResponse(removed_id=removed, freed_bytes=freed)

    @rpc(Role.ADMIN)
    async def PruneImages(self, request: pb.PruneImagesRequest, caller: Caller) -> pb.PruneImagesResponse:
        age = checks.seconds("unused_for", request.unused_for, 10 * checks.YEAR, allow_zero=True)
        removed, freed = await self._store_of(request.provider).prune(age)
        return pb.PruneImagesResponse(removed_ids=removed, freed_bytes=freed)


def _describe(store: ImageStore, image: Image) -> pb.Image:
    names = [shorten(name, store.settings.default_registry) for name in image.names]
    message = pb.Image(
        id=image.id,
        names=sorted(names, key=lambda name: ("@" in name, name)),
        size_bytes=image.size,
        in_use=bool(image.holders),
        config=image.config,
    )
    message.create_time.FromMilliseconds(int(image.created * 1000))
    message.use_time.FromMilliseconds(int(image.used * 1000))
    return message
