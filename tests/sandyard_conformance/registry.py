"""A registry on loopback that serves test images, and can be made slow or faulty."""

import gzip
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from sandyard_conformance import images


class MockRegistry:
    """A context manager. `intercept(request)` may wait, or return a status, headers and body to send."""

    def __init__(self, tls=None):
        #: What it serves, by path: a media type and bytes.
        self.content = {"/v2/": ("application/json", b"{}")}
        #: Every request so far. Each has `command`, `path`, `headers` and `body`.
        self.requests = []
        self.intercept = lambda request: None
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.registry = self
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
        self.port = self._http.server_port
        self.address = f"127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def add(self, image, name):
        """Serves `image` as `name`, such as `team/tool:1`, and returns the reference to pull."""
        repository, tag = name.split(":")

        def serve(kind, media_type, content):
            self.content[f"/v2/{repository}/{kind}/{images.digest_of(content)}"] = media_type, content
            return images.descriptor(media_type, content)

        packed = [self.packed(layer) for layer in image.layers]
        manifest = {
            "schemaVersion": 2,
            "mediaType": images.MANIFEST_TYPE,
            "config": serve("blobs", images.CONFIG_TYPE, image.config),
            "layers": [serve("blobs", f"{images.LAYER_TYPE}+gzip", content) for content in packed],
        }
        serve("manifests", images.MANIFEST_TYPE, content := images.encode(manifest))
        self.content[f"/v2/{repository}/manifests/{tag}"] = images.MANIFEST_TYPE, content
        return f"{self.address}/{name}"

    @staticmethod
    def packed(layer):
        return gzip.compress(layer.read_bytes(), 1, mtime=0)

    def digest(self, layer):
        return images.digest_of(self.packed(layer))

    def answer(self, request):
        if request.path not in self.content:
            fault = {"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}
            return 404, {"content-type": "application/json"}, images.encode(fault)
        media_type, content = self.content[request.path]
        headers = {"content-type": media_type, "docker-content-digest": images.digest_of(content)}
        if wanted := request.headers.get("range"):
            start = int(wanted.removeprefix("bytes=").partition("-")[0])
            return (
                206,
                headers | {"content-range": f"bytes {start}-{len(content) - 1}/{len(content)}"},
                content[start:],
            )
        return 200, headers, content


class _Handler(BaseHTTPRequestHandler):
    timeout = 30

    def handle(self):
        # A Docker daemon tries TLS first, and its greeting may hold no line break to wait for.
        with suppress(OSError):
            if self.rfile.peek(1).startswith(b"\x16"):
                self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
            else:
                super().handle()

    def respond(self):
        registry = self.server.registry
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        registry.requests.append(self)
        status, headers, body = registry.intercept(self) or registry.answer(self)
        with suppress(OSError):
            self.send_response(status)
            for name, value in ({"content-length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_POST = respond  # noqa: N815

    def log_message(self, *_):
        pass
