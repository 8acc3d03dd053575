"""Git entries, fetched from a real `git http-backend`."""

import base64
import os
import random
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from harness import require
from sandyard import AlreadyExists, FailedPrecondition, InvalidArgument, PermissionDenied, ResourceExhausted
from sandyard_conformance.probes import shell

TOKEN = "git-token-7f3a"
ENV = {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


class Backend(BaseHTTPRequestHandler):
    """Serves `/NAME`, `/private/NAME` to those who have the token, and redirects from `/to/HOST/...`."""

    def do_GET(self):
        self.server.seen.append(self.headers.get("Authorization"))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, _, query = self.path.partition("?")
        expected = "Basic " + base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()
        if path.startswith("/to/"):
            reply = f"302 Found\r\nLocation: http://{self.path[4:]}\r\n\r\n".encode()
        elif path.startswith("/private/") and self.headers.get("Authorization") != expected:
            reply = b"401 Unauthorized\r\n\r\n"
        else:
            env = ENV | {
                "GIT_PROJECT_ROOT": str(self.server.root),
                "GIT_HTTP_EXPORT_ALL": "1",
                "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
                "PATH_INFO": path.removeprefix("/private"),
                "QUERY_STRING": query,
                "REQUEST_METHOD": self.command,
                "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            }
            output = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True).stdout
            reply = output[8:] if output.startswith(b"Status: ") else b"200 OK\r\n" + output
        head, _, content = reply.partition(b"\r\n\r\n")
        self.wfile.write(b"HTTP/1.0 %s\r\nContent-Length: %d\r\n\r\n%s" % (head, len(content), content))

    do_POST = do_GET  # noqa: N815


@pytest.fixture(scope="module")
def forge(tmp_path_factory, certificate):
    require("git")
    root = tmp_path_factory.mktemp("forge")
    (root / "noise").write_bytes(random.Random(3).randbytes(3 << 20))
    script = """
        git() { command git -c user.name=t -c user.email=t@forge.test "$@"; }
        git init -qb main large; mv noise large; git -C large add .; git -C large commit -qm noise
        git init -qb main repo; cd repo; mkdir docs
        echo 1 > version; echo guide > docs/guide; echo 'docs export-ignore' > .gitattributes
        echo '#!/bin/sh' > run; chmod +x run; ln -s version link
        git add .; git commit -qm one; git tag -am one v1; git rev-parse HEAD
        git checkout -qb side/topic; echo 3 > version; git commit -qam side
        git update-ref refs/pull/7/head HEAD
        git checkout -q main; echo 2 > version; git commit -qam two; git rev-parse HEAD
    """
    first, last = subprocess.check_output(["sh", "-ec", script], cwd=root, env=ENV, text=True).split()
    with ExitStack() as stack:

        def serve(address, scheme="http"):
            server = stack.enter_context(ThreadingHTTPServer((address, 0), Backend))
            server.root, server.seen = root, []
            server.authority = f"{address}:{server.server_port}"
            server.url = f"{scheme}://{server.authority}"
            if scheme == "https":
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(*certificate)
                server.socket = context.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=[0.1]).start()
            stack.callback(server.shutdown)
            return server

        plain, secure, closed = serve("127.0.0.1"), serve("127.0.0.1", "https"), serve("127.0.0.2")
        yield SimpleNamespace(first=first, last=last, plain=plain, secure=secure, closed=closed)


def checkout(box, path, url, **source):
    return box.apply_manifest({"entries": {path: {"git": {"url": url, **source}}}})[path]


@pytest.mark.targets("local", "docker")
def test_a_checkout_is_there_at_create_and_git_finds_it_clean(create, forge, tmp_path):
    box = create(manifest={"entries": {".": {"git": f"{forge.plain.url}/repo"}}})
    assert shell(box, "./run; cat link docs/guide") == "2\nguide\n"
    box.download_tree(".", tmp_path)
    script = "git status --short --branch; git log --format=%H; git remote get-url origin"
    report = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=ENV, text=True)
    assert report.splitlines() == ["## main...origin/main", forge.last, f"{forge.plain.url}/repo"]


def test_one_tenants_stalled_fetches_keep_no_other_waiting(server, create, forge):
    boxes = [create() for _ in range(8)]
    with (
        create(on=server.client(server.token("neighbour"))) as other,
        ThreadPoolExecutor(len(boxes)) as threads,
        ExitStack() as sockets,
    ):
        silent = sockets.enter_context(socket.create_server(("127.0.0.1", 0)))
        silent.settimeout(60)
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/repo"
        stalled = [threads.submit(checkout, box, "r", url) for box in boxes]
        for _ in boxes:
            sockets.enter_context(silent.accept()[0])
        assert checkout(other, "r", f"{forge.plain.url}/repo") == forge.last
        assert not any(fetch.done() for fetch in stalled)


def test_every_kind_of_ref_is_found(box, forge):
    refs = {"v1": 1, forge.first: 1, forge.first[:8]: 1, "side/topic": 3, "refs/pull/7/head": 3}
    for index, (ref, version) in enumerate(refs.items()):
        commit = checkout(box, f"r{index}", f"{forge.plain.url}/repo", ref=ref)
        assert (box.read_file(f"r{index}/version"), commit == forge.first) == (
            b"%d\n" % version,
            version == 1,
        )
    checkout(box, "part", f"{forge.plain.url}/repo", subpath="docs/")
    assert [entry.name for entry in box.list_dir("part")] == ["guide"]
    checkout(box, "whole", f"{forge.plain.url}/repo", depth=0)
    assert (
        box.exists("r0/.git/shallow") or box.exists("r3/.git/shallow"),
        box.exists("whole/.git/shallow"),
    ) == (True, False)


def test_a_repeat_leaves_the_sandboxs_work_alone(box, forge):
    checkout(box, "src", f"{forge.plain.url}/repo")
    box.write_file("src/version", "edited")
    assert checkout(box, "src", f"{forge.plain.url}/repo") == forge.last
    with pytest.raises(AlreadyExists, match="another checkout"):
        checkout(box, "src", f"{forge.plain.url}/repo", ref="v1")
    assert box.read_file("src/version") == b"edited"


def test_failures_are_named_and_leave_nothing(server, box, forge):
    url = f"{forge.plain.url}/repo"
    for error, pattern, source in [
        (InvalidArgument, r"git\.url", {"url": "file:///repo"}),
        (InvalidArgument, r"git\.url.*password", {"url": url.replace("//", "//me:word@")}),
        (InvalidArgument, r"git\.ref", {"url": url, "ref": "--upload-pack=x"}),
        (InvalidArgument, r"git\.subpath", {"url": url, "subpath": "../x"}),
        (FailedPrecondition, "not found", {"url": url + "x"}),
        (FailedPrecondition, "absent", {"url": url, "ref": "absent"}),
        (FailedPrecondition, "no commit abcdef12", {"url": url, "ref": "abcdef12"}),
        (FailedPrecondition, "nodocs", {"url": url, "subpath": "nodocs"}),
        (ResourceExhausted, "2 MiB", {"url": f"{forge.plain.url}/large"}),
    ]:
        with pytest.raises(error, match=pattern):
            checkout(box, "src", **source)
    assert (box.list_dir(), list(server.state_dir.glob("workspace/tmp/*"))) == ([], [])


def test_a_closed_address_is_not_reached_even_by_a_redirect(box, forge):
    with pytest.raises(PermissionDenied, match=r"127\.0\.0\.2"):
        checkout(box, "src", f"{forge.closed.url}/repo")
    with pytest.raises(FailedPrecondition, match=r"127\.0\.0\.2"):
        checkout(box, "src", f"{forge.plain.url}/to/{forge.closed.authority}/repo")
    assert forge.closed.seen == []


def test_a_secret_goes_only_to_its_host(server, yard, box, forge, stored_by):
    yard.secrets.put("forge", TOKEN + "\n", hosts=[forge.secure.authority])
    with pytest.raises(FailedPrecondition):
        checkout(box, "src", f"{forge.secure.url}/private/repo")
    assert checkout(box, "src", f"{forge.secure.url}/private/repo", secret="forge") == forge.last
    assert box.exec(["grep", "-rie", TOKEN, "-e", "authorization", "."]).exit_code == 1
    assert stored_by(server, TOKEN.encode()) == []

    forge.plain.seen.clear()
    with pytest.raises(PermissionDenied, match="not bound"):
        checkout(box, "other", f"{forge.plain.url}/private/repo", secret="forge")
    with pytest.raises(FailedPrecondition, match="302"):
        checkout(box, "other", f"{forge.secure.url}/to/{forge.plain.authority}/private/repo", secret="forge")
    assert forge.plain.seen == []
