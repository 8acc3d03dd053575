"""Calls that overlap, at moments that a test through the server cannot choose."""

import asyncio
from unittest.mock import AsyncMock

import pytest

from sandyard import ResourceExhausted
from sandyard.v1.sandbox_pb2 import Sandbox
from sandyard.v1.workspace_pb2 import Manifest
from sandyard_server.sandboxes.features import Live
from sandyard_server.workspace import staging, tar
from sandyard_server.workspace.manifest.application import Applier
from sandyard_server.workspace.manifest.records import Record


async def nothing(*_):
    for item in ():
        yield item


def test_a_snapshot_can_tell_that_an_ephemeral_file_was_replaced_meanwhile():
    records = AsyncMock(**{"get.return_value": Record(ephemeral_paths=["/workspace/key"])})
    applier = Applier(records, None, None, tar.DEFAULT_LIMITS)
    live = Live(Sandbox(), AsyncMock(list_dir=nothing), unsaved_paths={"/workspace/key"})
    for text in ("one", "two"):
        left_out = set(live.unsaved_paths)
        asyncio.run(applier.apply(live, Manifest(entries=[{"path": "key", "text": text, "ephemeral": True}])))
        assert not live.unsaved_paths <= left_out
        assert len(live.unsaved_paths) == 2


def test_uploads_that_send_nothing_count_toward_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_MAX_ARCHIVES", 1)
    staged = staging.StagedArchives(tmp_path, 1 << 20)

    async def never_read():
        pytest.fail("the upload was let in")
        yield b""

    async def overlapped():
        with pytest.raises(ResourceExhausted, match="1 archives"):
            await staged.put("tenant", never_read())
        yield b"content"

    assert asyncio.run(staged.put("tenant", overlapped())).startswith("sha256:")
