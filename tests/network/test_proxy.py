"""What the proxy does with odd, hostile and long-lived connections."""

import hashlib
import itertools
import json
import os
import socketserver
import ssl

import pytest

from sandyard.v1.network_pb2 import NetworkPolicy
from sandyard_conformance.internet import Background
from sandyard_conformance.online import curl, logged, output, read_until, serve_inside
from sandyard_server.addresses import PROXY_INSIDE

LISTENER = """
import socket, sys, time
listener = socket.create_server(("", int(sys.argv[1])))
print("ready")
time.sleep(300)
"""

HOLD_CONNECTIONS = f"""
import select, socket, time
sockets = [socket.create_connection({PROXY_INSIDE}) for _ in range(40)]
refused = 0
while refused < 32:
    for each in select.select(sockets, [], [])[0]:
        refused += b" 503 " in each.recv(4096)
        sockets.remove(each)
print("refused", refused, flush=True)
time.sleep(300)
"""

UPGRADE = r"""
import os, socket, ssl, sys
host, key = sys.argv[1], os.environ["LIVE_KEY"]
tls = ssl.create_default_context().wrap_socket(socket.create_connection(sys.argv[1:]), server_hostname=host)
upgrade = "Connection: Upgrade\r\nUpgrade: websocket"
tls.sendall(f"GET /socket HTTP/1.1\r\nHost: {host}\r\nX-Key: {key}\r\n{upgrade}\r\n\r\n".encode())
answer = tls.makefile()
while answer.readline().strip():
    pass
tls.sendall(b"frame\n")
print(answer.read(), end="")
"""


class Greeter(Background, socketserver.TCPServer):
    """Speaks first, like a database, and answers when the client has ended its side."""

    def finish_request(self, request, client_address):
        request.sendall(b"greeting;")
        request.sendall(request.makefile("rb").read().upper())


def talk(box, *pieces):
    """Sends bytes to the proxy from inside, and returns all that comes back."""
    with box.connect(PROXY_INSIDE[1]) as tunnel:
        for piece in pieces:
            tunnel.send(piece)
        tunnel.send_eof()
        return b"".join(iter(tunnel.receive, b""))


def connect_to(page):
    return f"CONNECT {page.authority} HTTP/1.1\r\nHost: {page.authority}\r\n\r\n".encode()


def client_hello(name):
    outgoing = ssl.MemoryBIO()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name)
    with pytest.raises(ssl.SSLWantReadError):
        tls.do_handshake()
    return outgoing.read()


def in_small_records(hello):
    pieces = [hello[start : start + 7] for start in range(5, len(hello), 7)]
    return b"".join(hello[:3] + len(piece).to_bytes(2) + piece for piece in pieces)


def test_a_server_that_speaks_first_and_a_half_close(online, internet):
    internet.resolver.names["db.test"] = ["127.0.10.1"]
    script = """if True:
        import socket, sys
        s = socket.create_connection(("db.test", int(sys.argv[1])))
        first = s.recv(99); s.sendall(b"query"); s.shutdown(socket.SHUT_WR)
        print(first + s.makefile("rb").read())"""
    with Greeter(("127.0.10.1", 0), None) as database:
        box = online(allow=[f"tcp://db.test:{database.port}"])
        assert output(box.exec(["python3", "-c", script, str(database.port)])) == "b'greeting;QUERY'\n"


@pytest.mark.parametrize("framing", ["", "-H 'Transfer-Encoding: chunked'"])
def test_large_bodies_pass_whole_both_ways(online, site, framing):
    page = site("big.test", tls=False)
    page.files["/big"] = content = os.urandom(8 << 20)
    box = online(allow=[page.url])
    output(curl(box, f"-o big {page.url}/big"))
    seen = json.loads(output(curl(box, framing, f"--data-binary @big {page.url}/echo")))
    assert seen["sha256"] == hashlib.sha256(content).hexdigest()
    assert not [name for name in seen["headers"] if name.startswith("proxy-")]


def test_each_request_on_a_connection_is_checked(online, site):
    allowed, denied = site("yes.test", tls=False), site("no.test", tls=False)
    requests = [
        f"GET {page.url}/ HTTP/1.1\r\nHost: hidden.test\r\n\r\n".encode()
        for page in (allowed, allowed, denied)
    ]
    answer = talk(online(allow=[allowed.url]), b"".join(requests))
    assert answer.count(allowed.text.encode()) == 2
    assert (
        f"403 Forbidden (sandyard: the network policy does not allow {denied.authority})".encode() in answer
    )
    assert [headers["Host"] for _, headers in allowed.requests] == [allowed.authority] * 2
    assert (allowed.connections, denied.connections) == (1, 0)


def test_a_tunnel_keeps_to_its_host_and_scheme(online, site):
    plain, secure = site("plain.test", tls=False), site("secure.test")
    box = online(allow=[plain.url, secure.url])
    get = b"GET / HTTP/1.1\r\nHost: %b\r\n\r\n"
    assert plain.text.encode() in talk(box, connect_to(plain), get % b"plain.test")
    assert b"asked for the host hidden.test" in talk(box, connect_to(plain), get % b"hidden.test")
    assert talk(box, connect_to(secure), get % b"secure.test").endswith(b"established\r\n\r\n")
    assert b"not allow plain HTTP" in curl(box, f"http://{secure.authority}/").stdout
    assert (len(plain.requests), len(secure.requests)) == (1, 0)


def test_a_hello_is_understood_in_any_number_of_records(online, site):
    page = site("hello.test")
    box = online(allow=[page.url])

    def first_record_type(hello):
        return talk(box, connect_to(page), hello).partition(b"\r\n\r\n")[2][0]

    handshake, alert = 22, 21
    assert first_record_type(in_small_records(client_hello("HELLO.test"))) == handshake
    assert first_record_type(in_small_records(client_hello("hidden.test"))) == alert
    assert first_record_type(b"\x16\x03\x01\x00\x04\x01\xff\xff\xff") == alert
    assert logged(box, "egress_denied", "named the server hidden.test")
    assert logged(box, "egress_denied", "hello was refused")


def test_the_address_that_was_checked_is_the_one_dialled(online, site, internet):
    public = site("rebind.test", tls=False)
    closed = site("rebind.test", tls=False, address="127.0.11.1", port=public.port)
    answers = itertools.chain([["127.0.11.1", "127.0.10.1"]], itertools.repeat(["127.0.11.1"]))
    internet.resolver.names["rebind.test"] = lambda: next(answers)
    box = online(allow=[public.authority])
    assert curl(box, public.url).exit_code == 0
    assert b"resolves to a loopback address" in curl(box, public.url).stdout
    assert (public.connections, closed.connections) == (1, 0)


def test_a_second_address_is_tried(online, site, internet):
    page = site("two.test", tls=False)
    internet.resolver.names["two.test"] = ["127.0.10.9", "127.0.10.1", "127.0.10.8"]
    assert output(curl(online(allow=[page.authority]), page.url)) == page.text


def test_wildcards_and_ranges(online, site):
    page = site("deep.sub.wild.test", tls=False)
    box = online(allow=[f"*.wild.test:{page.port}"])
    assert output(curl(box, page.url)) == page.text
    assert curl(box, f"http://127.0.10.1:{page.port}/").exit_code == 22
    box.update(allow=["127.0.10.0/28"])
    assert output(curl(box, f"http://127.0.10.1:{page.port}/")) == page.text
    assert curl(box, page.url).exit_code == 22


def test_the_hosts_own_resolver_obeys_the_same_rules(create, site):
    page = site("localhost", tls=False, address="127.0.0.1")
    assert (
        b"resolves to a loopback address" in curl(create(allow=[page.url]), "--noproxy ''", page.url).stdout
    )
    assert page.connections == 0


def test_a_websocket_passes_with_its_bound_secret(online, online_yard, site):
    def shout_back(handler):
        handler.wfile.write(b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nhello;")
        handler.wfile.write(handler.rfile.readline().upper())
        handler.close_connection = True

    api = site("live.test")
    api.files["/socket"] = shout_back
    online_yard.secrets.put("LIVE_KEY", "l1ve-value", hosts=[api.authority])
    box = online(allow=[api.url], secrets=["LIVE_KEY"])
    assert output(box.exec(["python3", "-c", UPGRADE, api.host, str(api.port)])) == "hello;FRAME\n"
    assert api.requests[0][1]["X-Key"] == "l1ve-value"


def test_failures_name_their_cause(online, site):
    page = site("odd.test", tls=False)
    page.files["/garbage"] = lambda handler: handler.wfile.write(b"SSH-2.0\r\n\r\n")

    def cut_short(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n")
        handler.close_connection = True

    page.files["/cut"] = cut_short
    box = online(network="open")
    assert b"cannot resolve missing.test" in curl(box, "http://missing.test/").stdout
    assert b"Connection refused" in curl(box, f"http://127.0.10.7:{page.port}/").stdout
    assert b"no valid HTTP response" in curl(box, f"{page.url}/garbage").stdout
    assert curl(box, f"{page.url}/cut").exit_code == 18
    assert logged(box, "egress_failed", "missing.test")


def test_malformed_and_oversized_requests_are_answered(online, site):
    page = site("strict.test", tls=False)
    box = online(allow=[page.url])
    head = f"POST {page.url}/ HTTP/1.1\r\nHost: x\r\n".encode()
    for request, status in [
        (b"\x00\xff nonsense\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: x\r\n\r\n", 400),
        (b"GET ftp://strict.test/ HTTP/1.1\r\nHost: x\r\n\r\n", 400),
        (b"CONNECT strict.test HTTP/1.1\r\nHost: x\r\n\r\n", 400),
        (b"CONNECT strict.test:99999 HTTP/1.1\r\nHost: x\r\n\r\n", 400),
        (b"CONNECT 0x7f.1:80 HTTP/1.1\r\nHost: x\r\n\r\n", 400),
        (f"GET http://{page.authority}@other.test/ HTTP/1.1\r\nHost: x\r\n\r\n".encode(), 403),
        (head + b"Content-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400),
        (head + b"Content-Length: 4\r\nContent-Length: 5\r\n\r\n", 400),
        (head + b"Big: " + b"x" * 70_000 + b"\r\n\r\n", 431),
        (head + b"Big: " + b"x" * 200_000, 431),
    ]:
        assert talk(box, request).startswith(b"HTTP/1.1 %d " % status), request[:60]
    assert page.connections == 0


def test_denials_do_not_flood_the_log(online):
    box = online(allow=["allowed.test"])
    curl(box, "-o /dev/null 'http://denied-[1-300].test/'")
    box.stop()
    omitted = sum(int(message.split()[0]) for message in logged(box, "egress_omitted", "more connections"))
    named = len(logged(box, "egress_denied", "denied-"))
    assert named + omitted == 300
    assert named < 150


def test_a_flood_from_one_sandbox_is_bounded_and_spares_another(new_server, internet, site):
    page = site("calm.test", tls=False)
    yard = new_server(internet.config(max_connections=8, header_timeout=300)).client()
    noisy, calm = yard.create(allow=[page.url]), yard.create(allow=[page.url])
    flood = noisy.spawn(["python3", "-c", HOLD_CONNECTIONS])
    read_until(iter(flood), b"refused 32")
    assert output(curl(calm, page.url)) == page.text
    assert logged(noisy, "egress_denied", "8 connections open")
    flood.kill()
    assert output(curl(noisy, "-o /dev/null --retry 8 -w '%{http_code}'", page.url)) == "200"


def test_slow_senders_are_dropped_but_quiet_streams_are_not(new_server, internet, site):
    page = site("slow.test")
    box = new_server(internet.config(header_timeout=1)).client().create(allow=[page.url])
    stream = box.spawn(["curl", "-sSN", f"{page.url}/events"])
    page.events.put(b"before")
    read_until(iter(stream), b"before")
    for start, answer in [(b"GET http://slow", b" 408 "), (connect_to(page) + b"\x16\x03\x01\x02", b" 200 ")]:
        with box.connect(PROXY_INSIDE[1]) as tunnel:
            tunnel.send(start)
            assert answer in b"".join(iter(tunnel.receive, b""))
    page.events.put(b"after")
    page.events.put(None)
    assert output(stream.wait(60)) == "after"


def test_an_update_cuts_only_what_it_forbids(online, site):
    kept, dropped = site("kept.test"), site("dropped.test", tls=False)
    box = online(allow=[kept.authority, dropped.url])
    streams = [box.spawn(["curl", "-sSN", f"{page.url}/events"]) for page in (kept, dropped)]
    for page, stream in zip((kept, dropped), streams, strict=True):
        page.events.put(b"one")
        read_until(iter(stream), b"one")
    box.update(allow=[kept.url])
    for page in (kept, dropped):
        page.events.put(b"two")
        page.events.put(None)
    assert output(streams[0].wait(60)) == "two"
    assert streams[1].wait(60).stdout == b""
    hosts = output(box.exec("cat /etc/hosts"))
    assert ("kept.test" in hosts, "dropped.test" in hosts, "localhost" in hosts) == (True, False, True)


def test_a_port_that_the_workload_wants_can_be_left_to_it(online, site):
    page = site("busy.test", tls=False)
    box = online(network=NetworkPolicy(allow=[page.url], proxy_only=True))
    serve_inside(box, LISTENER, page.port)
    box.update(allow=[page.url])
    assert logged(box, "egress_limited", str(page.port))
    assert output(curl(box, page.url)) == page.text


def test_egress_returns_after_a_server_restart_and_a_stop(new_server, internet, site):
    api = site("again.test")
    server = new_server(internet.config())
    yard = server.client()
    yard.secrets.put("KEY", "still-here", hosts=[api.authority])
    box, locked = yard.create(allow=[api.authority], secrets=["KEY"]), yard.create(allow=[api.url])
    locked.update(network="none")
    for interrupt in (
        server.restart,
        lambda: (server.stop(), server.start()),
        lambda: (box.stop(), box.start()),
    ):
        interrupt()
        for route in ("", "--noproxy '*'"):
            output(curl(box, route, '-H "X-Key: $KEY"', api.url))
            assert api.requests.pop()[1]["X-Key"] == "still-here"
        assert b"does not allow" in curl(locked, f"http://{api.authority}").stdout
