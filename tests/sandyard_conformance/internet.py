"""A small internet on loopback: a resolver, a CA and web sites. Tests of egress dial nothing else."""

import contextlib
import hashlib
import json
import queue
import socket
import socketserver
import ssl
import tempfile
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import urlsplit

#: The server is told to open this part of loopback. The rest stays closed.
OPEN_RANGE = "127.0.10.0/24"


class Background(socketserver.ThreadingMixIn):
    daemon_threads = True
    block_on_close = False
    allow_reuse_address = True
    request_queue_size = 256

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients are cut off on purpose."""

    @property
    def port(self):
        return self.server_address[1]


class Resolver(Background, socketserver.UDPServer):
    """`names` maps a name to addresses, to another name as an alias, or to a function that gives either."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.names = {}
        self.asked = []
        self.ttl = 0

    def finish_request(self, request, client_address):
        import dns.message
        import dns.rcode
        import dns.rdatatype
        import dns.rrset

        query = dns.message.from_wire(request[0])
        reply = dns.message.make_response(query)
        name, kind = query.question[0].name.to_text(True), dns.rdatatype.to_text(query.question[0].rdtype)
        self.asked.append((name, kind))
        while isinstance(found := self.names.get(name), str):
            reply.answer.append(dns.rrset.from_text(f"{name}.", self.ttl, "IN", "CNAME", f"{found}."))
            name = found
        if found is None:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        elif kind == "A":
            reply.answer.append(
                dns.rrset.from_text(f"{name}.", self.ttl, "IN", "A", *(found() if callable(found) else found))
            )
        request[1].sendto(reply.to_wire(), client_address)


class Authority:
    def __init__(self, folder, name="Test CA"):
        from cryptography import x509
        from cryptography.hazmat.primitives.asymmetric import ec

        self._folder, self._name = Path(folder), name
        self._key = ec.generate_private_key(ec.SECP256R1())
        usage = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        self.file = self._folder / f"{name}.pem"
        self.file.write_bytes(self._issue(name, self._key, x509.BasicConstraints(True, None), usage))

    def key_and_certificate(self, *hosts):
        from cryptography import x509
        from cryptography.hazmat.primitives.asymmetric import ec
        from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

        key = ec.generate_private_key(ec.SECP256R1())
        leaf = self._issue("site", key, x509.SubjectAlternativeName(map(x509.DNSName, hosts)))
        path = self._folder / f"{hosts[0]}.pem"
        path.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()) + leaf)
        return path

    def context(self, *hosts):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.key_and_certificate(*hosts))
        return context

    def _issue(self, name, key, *extensions):
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization

        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            x509.Name.from_rfc4514_string(f"CN={self._name}"),
            x509.Name.from_rfc4514_string(f"CN={name}"),
            key.public_key(),
            x509.random_serial_number(),
            now - timedelta(1),
            now + timedelta(7),
        )
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        )
        for extension in (*extensions, *identifiers):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


class Site(Background, socketserver.TCPServer):
    """Serves `files`, and:

    - `/` says `text`;
    - `/echo` describes the request in JSON;
    - `/events` sends what is put into `events`, until that is None.
    """

    def __init__(self, address, port, host, context):
        super().__init__((address, port), _Pages)
        self.host, self.text, self._context = host, f"hello from {host}", context
        self.authority = f"{host}:{self.port}"
        self.url = f"{'https' if context else 'http'}://{self.authority}"
        self.files = {}
        self.events = queue.Queue()
        #: The path and headers of each request.
        self.requests = []
        self.connections = 0

    def finish_request(self, request, client_address):
        self.connections += 1
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self._context.wrap_socket(request, server_side=True) if self._context else request as stream:
            super().finish_request(stream, client_address)


class _Pages(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        site, path = self.server, urlsplit(self.path).path
        site.requests.append((self.path, self.headers))
        body = b"".join(self._body())
        if path == "/events":
            return self._stream_events()
        headers = {name.lower(): value for name, value in self.headers.items()}
        echo = {"path": self.path, "headers": headers, "sha256": hashlib.sha256(body).hexdigest()}
        pages = {"/": site.text.encode(), "/echo": json.dumps(echo).encode()}
        content = site.files.get(path, pages.get(path))
        if callable(content):
            return content(self)
        self.send_response(404 if content is None else 200)
        self.send_header("Content-Type", "text/html" if path.endswith("/") else "application/octet-stream")
        self.send_header("Content-Length", str(len(content or b"")))
        self.send_header("X-Saw", self.headers.get("Authorization", "nothing"))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content or b"")
        return None

    do_HEAD = do_POST = do_PUT = do_GET  # noqa: N815

    def _body(self):
        yield self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while self.headers.get("Transfer-Encoding") == "chunked":
            size = int(self.rfile.readline(), 16)
            yield self.rfile.read(size + 2)[:-2]
            if not size:
                return

    def _stream_events(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        while (event := self.server.events.get(timeout=120)) is not None:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(event), event))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


class Internet(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="internet-")))
        self.folder.chmod(0o755)
        self.resolver = self.enter_context(Resolver())
        self.authority = Authority(self.folder)

    def config(self, **more):
        """For a server that resolves names here and trusts this CA."""
        table = {
            "resolver": f"127.0.0.1:{self.resolver.port}",
            "open_ranges": [OPEN_RANGE],
            "extra_ca_files": [self.authority.file],
        }
        return {"network": table | more}

    def site(self, host, *, tls=True, address="127.0.10.1", port=0):
        """`tls` may be a context, for a certificate other than the right one."""
        self.resolver.names[host] = [address]
        return Site(address, port, host, self.authority.context(host) if tls is True else tls or None)
