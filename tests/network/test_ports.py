"""Exposed ports and tunnels."""

import hashlib
import json
import os
import select
import socket
import ssl
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import httpx
import pytest

import sandyard
from harness import wait_until
from sandyard.v1.port_pb2 import ExposePortRequest
from sandyard_conformance.online import serve_inside

APPLICATION = Path(__file__).with_name("application.py").read_text()


@pytest.fixture
def http():
    with httpx.Client(trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def app(yard):
    with yard.create() as box:
        serve_inside(box, APPLICATION, 8000)
        yield box


def test_the_token_never_enters_the_sandbox(app, http):
    url = app.expose(8000).url
    token = url.split("/")[-2]
    headers = {"Referer": url + "page", "Authorization": "Bearer the-apps-own", "Origin": url.split("/p/")[0]}
    answer = http.get(f"{url}a%20b/%2F?x=1&next=/p/{token}/home", headers=headers)
    seen = answer.json()
    assert seen["path"] == "/a%20b/%2F?x=1&next=/home"
    assert seen["headers"]["authorization"] == "Bearer the-apps-own"
    assert (seen["headers"]["host"], seen["headers"]["origin"]) == ("localhost:8000", "http://localhost:8000")
    assert token not in answer.text


def test_redirects_cookies_and_absolute_paths_stay_within_the_exposure(app, http):
    url = app.expose(8000).url
    origin, root = url.split("/p/")[0], httpx.URL(url).path
    answer = http.get(url + "login")
    assert answer.headers["Location"] == root + "home"
    assert answer.headers["Set-Cookie"] == f"id=1; HttpOnly; Path={root}"
    assert "Service-Worker-Allowed" not in answer.headers
    assert http.get(url.rstrip("/")).headers["Location"] == root
    assert http.get(f"{origin}/app.js", headers={"Referer": url}).headers["Location"] == root + "app.js"
    assert http.get(f"{origin}/app.js").status_code == 404


def test_bodies_pass_whole(app, http):
    url, body = app.expose(8000).url, os.urandom(5 << 20)
    for content in (body, iter([body[:99], body[99:]])):
        answer = http.post(url, content=content, headers={"Content-Encoding": "gzip"})
        assert answer.json()["sha256"] == hashlib.sha256(body).hexdigest()
    assert http.head(url).status_code == 200
    with pytest.raises(httpx.RemoteProtocolError):
        http.get(url + "cut")


def test_events_arrive_unbuffered_until_the_url_is_revoked(app, http):
    exposure, other = app.expose(8000), app.expose(8000)
    with http.stream("GET", exposure.url + "events") as stream:
        lines = stream.iter_lines()
        assert next(lines) == "data: first"
        app.revoke(exposure.id)
        with pytest.raises(httpx.TransportError):
            list(lines)
    app.revoke(exposure.id)
    assert (http.get(exposure.url).status_code, http.get(other.url).status_code) == (404, 200)
    assert exposure.id not in [each.id for each in app.exposures()]


async def test_websockets_pass_until_the_url_is_revoked(app):
    exposure = app.expose(8000)
    async with aiohttp.ClientSession() as session, session.ws_connect(exposure.url, protocols=["chat"]) as ws:
        assert ws.protocol == "chat"
        for text in ("one", "two"):
            await ws.send_str(text)
            assert await ws.receive_str(timeout=60) == text.upper()
        app.revoke(exposure.id)
        assert (await ws.receive(timeout=60)).type in (aiohttp.WSMsgType.CLOSED, aiohttp.WSMsgType.ERROR)


def test_exposures_expire(app, http):
    web, tcp = app.expose(8000, ttl=0.5), app.expose(8000, "tcp", ttl=0.5)
    wait_until(lambda: http.get(web.url).status_code == 404)
    wait_until(lambda: tcp.id not in [each.id for each in app.exposures()])
    with pytest.raises(httpx.TransportError):
        http.get(f"http://{tcp.address}/")


def test_a_repeat_gives_the_same_url_and_a_listing_gives_none(app, yard):
    def expose(port):
        request = ExposePortRequest(sandbox=app.id, port=port, request_id="once", ttl={"seconds": 600})
        return yard.rpc.call(yard.rpc.sandboxes.ExposePort, request).exposure

    assert expose(8000) == expose(8000)
    with pytest.raises(sandyard.AlreadyExists):
        expose(8001)
    assert {each.url for each in app.exposures()} == {""}


@pytest.mark.parametrize(
    "fields", [{"port": 0}, {"port": 65536}, {"kind": 7}, {"ttl": {}}, {"request_id": "x" * 129}]
)
def test_bad_requests_name_their_field(app, yard, fields):
    with pytest.raises(sandyard.InvalidArgument) as caught:
        yard.rpc.call(
            yard.rpc.sandboxes.ExposePort, ExposePortRequest(sandbox=app.id, **{"port": 1} | fields)
        )
    assert [caught.value.details["field"]] == list(fields)


def test_a_port_with_no_listener_says_so(app, http):
    answer = http.get(app.expose(8001).url)
    assert (answer.status_code, "8001" in answer.text) == (502, True)
    with pytest.raises(sandyard.FailedPrecondition, match="8001"):
        app.connect(8001)


def test_a_tunnel_carries_large_data_and_a_half_close(app):
    body = os.urandom(2 << 20)
    with app.connect(8000) as tunnel:
        tunnel.send(b"POST / HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(body) + body)
        tunnel.send_eof()
        answer = b"".join(iter(tunnel.receive, b""))
    assert json.loads(answer.partition(b"\r\n\r\n")[2])["sha256"] == hashlib.sha256(body).hexdigest()


def test_exposures_last_as_long_as_their_sandbox(new_server, http):
    server = new_server()
    box = server.client().create()
    assert "ingress" not in server.log
    serve_inside(box, APPLICATION, 8000)
    urls = [box.expose(8000).url, f"http://{box.expose(8000, 'tcp').address}/"]
    revoked = box.expose(8000)
    box.revoke(revoked.id)
    server.restart()
    assert [http.get(url).status_code for url in (*urls, revoked.url)] == [200, 200, 404]
    box.stop()
    assert http.get(urls[0]).status_code == 503
    box.start()
    serve_inside(box, APPLICATION, 8000)
    assert [http.get(url).status_code for url in urls] == [200, 200]
    box.delete()
    assert http.get(urls[0]).status_code == 404
    token = urls[0].split("/")[-2].encode()
    assert not [path for path in server.state_dir.glob("*.db*") if token in path.read_bytes()]
    assert token.decode() not in server.log


def test_the_operator_sets_the_address_tls_and_bound(new_server, internet):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    pem = internet.authority.key_and_certificate("localhost")
    table = {"listen": f"127.0.0.1:{port}", "public_url": f"https://localhost:{port}/", "max_connections": 1}
    box = new_server({"ingress": table | {"tls_certificate": pem, "tls_key": pem}}).client().create()
    serve_inside(box, APPLICATION, 8000)
    url = box.expose(8000).url
    assert url.startswith(f"https://localhost:{port}/p/")
    trust = ssl.create_default_context(cafile=internet.authority.file)
    with httpx.Client(verify=trust, trust_env=False, timeout=60) as http:
        with http.stream("GET", url + "events"):
            assert http.get(url).status_code == 429
        wait_until(lambda: http.get(url).status_code == 200)


def test_silent_connections_push_out_only_each_other(new_server, http):
    box = new_server({"ingress": {"max_idle_connections": 4}}).client().create()
    serve_inside(box, APPLICATION, 8000)
    url = httpx.URL(box.expose(8000).url)
    with ExitStack() as opened:

        def connect():
            return opened.enter_context(socket.create_connection((url.host, url.port), 30))

        busy, received = connect(), b""
        busy.sendall(f"GET {url.path}events HTTP/1.1\r\nHost: x\r\n\r\n".encode())
        while not received.endswith(b"first\n\n\r\n"):
            received += busy.recv(4096) or pytest.fail("the stream ended")
        silent = [connect() for _ in range(12)]
        assert [link.recv(1) for link in silent[:8]] == [b""] * 8
        assert http.get(url).status_code == 200
        assert not select.select([busy], [], [], 0)[0]
