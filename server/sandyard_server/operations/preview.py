"""A dry run of everything that removes things by itself."""

import time

from sandyard.v1.admin_service_pb2 import PreviewReapResponse
from sandyard.v1.sandbox_pb2 import END_REASON_EXPIRED, IDLE_ACTION_STOP
from sandyard_server.images import ImageStore
from sandyard_server.sandboxes import Sandboxes
from sandyard_server.sandboxes.reaper import Reaper

Item = PreviewReapResponse.Item
_MAX_ITEMS = 10_000


async def preview_reap(sandboxes: Sandboxes, reaper: Reaper, within: float) -> PreviewReapResponse:
    at = time.time() + within
    items = []
    for entry, reason in reaper.due(at):
        sandbox = entry.sandbox
        if reason == END_REASON_EXPIRED:
            why = f"delete: its lifetime ends at {sandbox.expire_time.ToJsonString()}"
        else:
            action = "stop" if sandbox.spec.idle_action == IDLE_ACTION_STOP else "delete"
            why = f"{action}: idle, unless a background command still runs"
        items.append(Item(kind="sandbox", id=sandbox.id, tenant=sandbox.tenant, reason=why))
    for sandbox_id, tenant in await reaper.past_retention(_MAX_ITEMS + 1, within):
        items.append(Item(kind="record", id=sandbox_id, tenant=tenant, reason="remove: past retention"))
    for name in sandboxes.providers:
        images = getattr(sandboxes.providers[name], "images", None)
        if isinstance(images, ImageStore) and (days := images.settings.keep_unused_days):
            unused = (
                image for image in images.all() if not image.holders and image.used <= at - days * 86400
            )
            items += (
                Item(kind="image", id=image.id, reason=f"remove: unused for {days:g} days")
                for image in unused
            )
    return PreviewReapResponse(items=items[:_MAX_ITEMS], truncated=len(items) > _MAX_ITEMS)
