"""A web application for tests of ports to run in a sandbox, on the standard library alone."""

import base64
import hashlib
import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class Pages(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.headers["Upgrade"]:
            self.shout_back()
        elif self.path == "/login":
            headers = {"Location": "http://localhost:8000/home", "Set-Cookie": "id=1; Path=/; HttpOnly"}
            self.begin(302, headers | {"Service-Worker-Allowed": "/", "Content-Length": 0})
        elif self.path in ("/events", "/cut"):
            self.begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
            self.wfile.write(b"d\r\ndata: first\n\n\r\n")
            self.close_connection = self.path == "/cut"
        else:
            self.describe_request()

    do_HEAD = do_POST = do_GET  # noqa: N815

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def describe_request(self):
        digest = hashlib.sha256(self.rfile.read(int(self.headers["Content-Length"] or 0)))
        size = self.headers["Transfer-Encoding"]
        while size:
            size = int(self.rfile.readline(), 16)
            digest.update(self.rfile.read(size + 2)[:-2])
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = json.dumps({"path": self.path, "headers": headers, "sha256": digest.hexdigest()}).encode()
        self.begin(200, {"Content-Length": len(body)})
        if self.command != "HEAD":
            self.wfile.write(body)

    def shout_back(self):
        """Answers short text frames in upper case."""
        proof = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID).encode()).digest()
        accept = {"Sec-WebSocket-Accept": base64.b64encode(proof).decode(), "Sec-WebSocket-Protocol": "chat"}
        self.begin(101, {"Upgrade": "websocket", "Connection": "Upgrade", **accept})
        while head := self.rfile.read(6):
            text = bytes(byte ^ head[2 + n % 4] for n, byte in enumerate(self.rfile.read(head[1] & 127)))
            self.wfile.write(bytes([0x81, len(text)]) + text.upper())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Pages)
    print("ready")
    server.serve_forever()
