# Generated from ../_async/edits.py by `make generate`. Do not edit.
"""Changes many of a sandbox's files at once, all or nothing."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import IO, Any

from sandyard._command import user_text
from sandyard._fields import build
from sandyard._paths import User
from sandyard._sync import primitives
from sandyard._sync.handle import Handle
from sandyard._sync.transport import Transport
from sandyard._sync.upload import Upload
from sandyard.v1 import file_service_pb2 as service
from sandyard.v1.file_service_pb2_grpc import FileServiceStub
from sandyard.v1.workspace_pb2 import Manifest

#: The path of a TOML, YAML or JSON file, what such a file holds, or the message itself.
ManifestSource = str | os.PathLike[str] | Mapping[str, Any] | Manifest


class Edits(Handle):
    def apply_patch(
        self,
        patch: str | Iterable[service.PatchOperation],
        *,
        max_fuzz: int | None = None,
        dry_run: bool = False,
        user: User = None,
    ) -> service.ApplyPatchResponse:
        """Applies a V4A patch. The reply says what was done to each file, and with how much fuzz."""
        request = build(
            service.ApplyPatchRequest,
            sandbox=self.id,
            patch=patch if isinstance(patch, str) else None,
            operations=None if isinstance(patch, str) else list(patch),
            max_fuzz=max_fuzz,
            dry_run=dry_run,
            user=user_text(user),
        )
        return self._rpc.call(self._files.ApplyPatch, request, repeatable=dry_run)

    def apply_manifest(self, manifest: ManifestSource) -> dict[str, str]:
        """Uploads the manifest's local files and applies it. Returns each git entry's commit by its path."""
        request = service.ApplyManifestRequest(sandbox=self.id, manifest=stage_manifest(self._rpc, manifest))
        return dict((self._rpc.call(self._files.ApplyManifest, request)).commits)


def stage_manifest(rpc: Transport, source: ManifestSource) -> Manifest:
    """Reads a manifest, and sends ahead the local files that are too large to go with it."""
    from sandyard import manifest

    header = service.StageArchiveRequest(header=service.StageArchiveRequest.Header())
    with primitives.run_blocking(manifest.prepare, source) as prepared:
        for archive in prepared.uploads:
            upload = Upload(rpc, rpc.stub(FileServiceStub).StageArchive, header)
            upload.send(partial(_rewound, archive.file), repeatable=True)
        return prepared.message


def _rewound(file: IO[bytes]) -> IO[bytes]:
    file.seek(0)
    return file
