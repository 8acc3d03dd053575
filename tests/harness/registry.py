"""Debian's `docker-registry` on loopback, and a way to push test images to it."""

import gzip
import json
import socket
import subprocess
import time
from pathlib import Path

import httpx
import zstandard

from harness import images, require

_COMPRESSORS = {
    "gzip": lambda content: gzip.compress(content, 1, mtime=0),
    "zstd": zstandard.compress,
    "": lambda content: content,
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Registry:
    """A context manager. `address` is `127.0.0.1:PORT`, and it speaks plain HTTP.

    `settings` adds tables to its config file, and `auth` is what pushes then send. Registries that are
    given the same `folder` hold the same images, so one that is started with `prefix` (such as
    `nsenter --net=...`) in another network namespace can serve what was pushed to one out here.
    """

    def __init__(self, folder, *, port=None, settings=None, auth=None, prefix=()):
        require("docker-registry")
        self.folder = Path(folder)
        self.address = f"127.0.0.1:{port or free_port()}"
        self._settings = settings or {}
        self._prefix = prefix
        self._http = httpx.Client(base_url=f"http://{self.address}", auth=auth, trust_env=False, timeout=120)

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        config = self.folder / f"config-{time.monotonic_ns()}.yml"
        settings = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(self.folder / "data")}},
            "http": {"addr": self.address, "secret": "test"},
        }
        config.write_text(json.dumps(settings | self._settings))
        self.log = config.with_suffix(".log")
        with self.log.open("wb") as log:
            command = [*self._prefix, "docker-registry", "serve", config]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        deadline = time.monotonic() + 60
        while "listening on" not in self.log.read_text():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.__exit__()
                raise RuntimeError(f"the registry did not start: {self.log.read_text()}")
            time.sleep(0.02)
        return self

    def __exit__(self, *_):
        self._http.close()
        self._process.kill()
        self._process.wait()

    def push(self, image, name, compression="gzip"):
        """Pushes `image` as `name`, such as `team/tool:1`, and returns the reference to pull."""
        repository, tag = name.split(":")
        self._put_manifest(repository, tag, self._push_blobs(image, repository, compression))
        return f"{self.address}/{name}"

    def push_index(self, variants, name):
        """The same for one image per architecture."""
        repository, tag = name.split(":")
        entries = []
        for image in variants:
            entry = self._put_manifest(repository, None, self._push_blobs(image, repository, "gzip"))
            architecture = json.loads(image.config)["architecture"]
            entries.append(entry | {"platform": {"os": "linux", "architecture": architecture}})
        index = {"schemaVersion": 2, "mediaType": images.INDEX_TYPE, "manifests": entries}
        self._put_manifest(repository, tag, index)
        return f"{self.address}/{name}"

    def _push_blobs(self, image, repository, compression):
        layer_type = f"{images.LAYER_TYPE}+{compression}".rstrip("+")
        compress = _COMPRESSORS[compression]
        return {
            "schemaVersion": 2,
            "mediaType": images.MANIFEST_TYPE,
            "config": self._put_blob(repository, images.CONFIG_TYPE, image.config),
            "layers": [
                self._put_blob(repository, layer_type, compress(x.read_bytes())) for x in image.layers
            ],
        }

    def _put_blob(self, repository, media_type, content):
        entry = images.descriptor(media_type, content)
        begun = self._http.post(f"/v2/{repository}/blobs/uploads/").raise_for_status()
        url = httpx.URL(begun.headers["location"]).copy_add_param("digest", entry["digest"])
        self._http.put(url, content=content).raise_for_status()
        return entry

    def _put_manifest(self, repository, tag, document):
        content = images.encode(document)
        entry = images.descriptor(document["mediaType"], content)
        url = f"/v2/{repository}/manifests/{tag or entry['digest']}"
        self._http.put(url, content=content, headers={"content-type": entry["mediaType"]}).raise_for_status()
        return entry
