"""Egress, bound secrets and ports, against sites and a resolver on the tests' own loopback."""

import json
import os
import socket
from urllib.request import ProxyHandler, build_opener

import pytest

from sandyard_conformance.online import (  # noqa: F401
    curl,
    internet,
    logged,
    online,
    online_server,
    online_yard,
    output,
    read_until,
    serve_inside,
    site,
)

# ruff: noqa: F811

WEB_SERVER = """
import http.server, sys
class Page(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"inside " + self.path.encode())
server = http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Page)
print("ready")
server.serve_forever()
"""

#: It is given the value reversed, so that its own memory never holds it.
SEARCH = """
import os, re, sys
reversed_value = sys.stdin.buffer.read()
def look(place, data):
    if reversed_value in data[::-1]:
        print("found in", place)
for top in ("/run", "/etc", "/tmp", "/workspace", "/root", "/home", "/dev/shm"):
    for folder, below, names in os.walk(top):
        below[:] = [name for name in below if os.path.join(folder, name) != sys.base_prefix]
        for path in filter(os.path.isfile, (os.path.join(folder, name) for name in names)):
            try:
                look(path, open(path, "rb").read())
            except OSError:
                pass
for pid in set(filter(str.isdigit, os.listdir("/proc"))) - {str(os.getpid())}:
    try:
        for name in ("cmdline", "environ"):
            look(name, open(f"/proc/{pid}/{name}", "rb").read())
        with open(f"/proc/{pid}/mem", "rb", 0) as memory:
            for start, end in re.findall(r"(?m)^(\\w+)-(\\w+) rw", open(f"/proc/{pid}/maps").read()):
                memory.seek(int(start, 16))
                look("memory", memory.read(int(end, 16) - int(start, 16)))
    except OSError:
        pass
"""

#: Calls the API, and dumps its own memory, since not every kernel lets another process read it.
CALLER = """
import ctypes, os, re, sys, time, urllib.request
request = urllib.request.Request(sys.argv[1], headers={"Authorization": "Bearer " + os.environ["API_KEY"]})
answer = urllib.request.urlopen(request).read()
with open("/tmp/memory", "wb") as dump:
    for start, end in re.findall(r"(?m)^(\\w+)-(\\w+) rw", open("/proc/self/maps").read()):
        size = int(end, 16) - int(start, 16)
        try:
            os.write(dump.fileno(), (ctypes.c_char * size).from_address(int(start, 16)))
        except OSError:
            pass
print(answer.decode(), "done", flush=True)
time.sleep(300)
"""


@pytest.mark.needs("no_network")
def test_a_sandbox_reaches_nothing_by_default(online, site):
    page = site("default.test", tls=False)
    box = online()
    assert curl(box, "--max-time 5", f"http://127.0.10.1:{page.port}/").exit_code != 0
    assert page.connections == 0
    assert "proxy" not in output(box.exec("env")).lower()


@pytest.mark.needs("egress_allowlist")
def test_an_alias_works_before_and_after_its_address_changes(online, site, internet):
    certificate = internet.authority.context("pkg.test")
    old = site("old.cdn.test", tls=certificate, address="127.0.10.2")
    new = site("new.cdn.test", tls=certificate, address="127.0.10.3", port=old.port)
    other = site("other.test")
    box = online(allow=[f"pkg.test:{old.port}"])
    for current in (old, new):
        internet.resolver.names["pkg.test"] = current.host
        assert output(curl(box, f"https://pkg.test:{old.port}/")) == current.text
        assert output(curl(box, "--noproxy '*'", f"https://pkg.test:{old.port}/")) == current.text

    assert curl(box, other.url).exit_code == 56
    assert logged(box, "egress_denied", other.authority)
    assert other.connections == 0
    assert not [name for name, _ in internet.resolver.asked if name == "other.test"]


@pytest.mark.needs("egress_allowlist")
def test_locking_down_cuts_downloads_and_leaves_loopback(online, site):
    mirror = site("mirror.test")
    box = online(allow=[mirror.authority])
    serve_inside(box, WEB_SERVER, 8000)
    download = box.spawn(["curl", "-sSN", f"{mirror.url}/events"])
    mirror.events.put(b"begun")
    read_until(iter(download), b"begun")

    box.update(network="none")

    mirror.events.put(b"too late")
    mirror.events.put(None)
    result = download.wait(60)
    assert result.exit_code != 0
    assert b"too late" not in result.stdout
    assert curl(box, mirror.url).exit_code != 0
    assert curl(box, "--noproxy '*'", mirror.url).exit_code != 0
    assert mirror.connections == 1
    assert logged(box, "egress_denied", mirror.authority)
    assert output(curl(box, "http://localhost:8000/x")) == "inside /x"


@pytest.mark.needs("egress_allowlist", "read_only_root", "multiple_users")
def test_a_policy_can_be_widened_under_a_read_only_root(online, site):
    page = site("later.test")
    box = online(read_only_root=True, user="4321")
    box.update(allow=[page.authority])
    assert output(curl(box, page.url)) == page.text
    assert output(curl(box, "--noproxy '*'", page.url)) == page.text


@pytest.mark.needs("egress_allowlist")
def test_closed_addresses_stay_closed_whatever_the_policy(online, site):
    closed, public = site("closed.test", tls=False, address="127.0.11.1"), site("public.test", tls=False)
    box = online(network="open", allow=[closed.authority, "127.0.0.0/8"])
    assert output(curl(box, public.url)) == public.text
    for host in ("closed.test", "127.0.11.1", "[::ffff:127.0.11.1]"):
        assert b"loopback address" in curl(box, f"'http://{host}:{closed.port}/'").stdout
    assert curl(box, "--noproxy '*'", closed.url).exit_code != 0
    assert closed.connections == 0


@pytest.mark.needs("egress_allowlist")
def test_tls_that_names_another_server_is_refused(online, site, internet):
    front = site("front.test", tls=internet.authority.context("front.test", "hidden.test"))
    box = online(allow=[front.authority])
    for route in ("", "--noproxy '*'"):
        assert curl(box, route, f"--connect-to ::{front.authority}", "https://hidden.test/").exit_code == 35
    assert front.requests == []
    assert logged(box, "egress_denied", "hidden.test")


@pytest.mark.needs("bound_secrets")
def test_a_bound_secret_reaches_its_host_and_never_the_sandbox(online, online_yard, online_server, site):
    api, other = site("api.test"), site("unbound.test")
    value = f"key-{os.urandom(16).hex()}"
    online_yard.secrets.put("API_KEY", value, hosts=[api.authority])
    box = online(allow=[api.authority, other.authority], secrets=["API_KEY"], env={"CONTROL": "visible-7f3a"})

    answer = read_until(iter(box.spawn(["python3", "-c", CALLER, f"{api.url}/echo"])), b"done")
    assert api.requests[0][1]["Authorization"] == f"Bearer {value}"
    assert f"Bearer {'*' * len(value)}".encode() in answer
    elsewhere = json.loads(output(curl(box, '-H "Authorization: $API_KEY"', f"{other.url}/echo")))
    assert elsewhere["headers"]["authorization"].startswith("sandyard-secret-")

    assert output(box.exec(["python3", "-c", SEARCH], stdin=value[::-1])) == ""
    assert "found in /tmp/memory" in output(box.exec(["python3", "-c", SEARCH], stdin="visible-7f3a"[::-1]))
    assert value not in f"{box.info} {list(box.logs())} {online_server.log}"


@pytest.mark.needs("bound_secrets")
def test_events_pass_at_once_and_rotation_takes_effect_at_once(online, online_yard, site):
    api = site("model.test")
    online_yard.secrets.put("MODEL_KEY", "first-value", hosts=[api.authority])
    box = online(allow=[api.authority], secrets=["MODEL_KEY"])
    process = box.spawn(f"curl -sSN --noproxy '*' -H \"X-Key: $MODEL_KEY\" {api.url}/events {api.url}/")
    chunks = iter(process)
    for event in (b"data: 1\n\n", b"data: 2\n\n"):
        api.events.put(event)
        read_until(chunks, event)
    online_yard.secrets.put("MODEL_KEY", "second-value")
    api.events.put(None)
    assert process.wait(60).exit_code == 0
    assert [headers["X-Key"] for _, headers in api.requests] == ["first-value", "second-value"]
    assert api.connections == 1


@pytest.mark.needs("output_redaction")
def test_a_plain_secret_is_given_and_masked(yard, create):
    yard.secrets.put("PLAIN", "pl41n-v4lue")
    box = create(secrets=["PLAIN"])
    result = box.exec('echo "<$PLAIN>"; echo "$PLAIN" >&2; echo "$PLAIN" | tr a-z A-Z')
    assert (result.stdout, result.stderr) == (b"<***********>\nPL41N-V4LUE\n", b"***********\n")


@pytest.mark.needs("posix_files", "multiple_users", "read_only_root")
def test_a_secret_file_belongs_to_the_sandboxs_user(yard, create):
    yard.secrets.put("KEY_FILE", b"line one\nline two\xff\n")
    box = create(secrets=[{"name": "KEY_FILE", "file": "key"}], user="4321", read_only_root=True)
    describe = (
        "import os; s = os.stat('key'); print(os.stat('.').st_uid, s.st_uid, oct(s.st_mode), s.st_size)"
    )
    shown = output(box.exec(f'python3 -c "{describe}"; cat key', cwd="/run/sandyard/secrets"))
    assert shown == f"0 4321 0o100600 19\n{'*' * 18}\n"


@pytest.mark.needs("ports")
def test_a_port_is_reached_by_url_address_and_tunnel(box):
    serve_inside(box, WEB_SERVER, 8080)
    fetch = build_opener(ProxyHandler({})).open
    assert fetch(box.expose(8080).url + "a?b=1").read() == b"inside /a?b=1"
    assert fetch(f"http://{box.expose(8080, 'tcp').address}/c").read() == b"inside /c"
    with box.forward(8080) as forward, socket.create_connection(forward.address.split(":")) as connection:
        connection.sendall(b"GET /d HTTP/1.0\r\n\r\n")
        assert connection.makefile("rb").read().endswith(b"inside /d")
