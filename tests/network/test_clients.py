"""Real programs in a sandbox, with no set-up inside: directly, and behind a company proxy."""

import hashlib
import io
import json
import os
import socket
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

from harness import require, require_root, wait_until
from sandyard_conformance.online import curl, logged, output

GO_CLIENT = """package main

import ("io"; "log"; "net/http"; "os")

func main() {
    response, err := http.Get(os.Args[1])
    if err != nil { log.Fatal(err) }
    io.Copy(os.Stdout, response.Body)
}
"""


def require_inside(program):
    """With no image, a sandbox has the host's /usr."""
    if not os.path.realpath(path := require(program)).startswith("/usr/"):
        pytest.skip(f"needs {program} under /usr")
    return path


@pytest.fixture(scope="module")
def tinyproxy(internet):
    program = require("tinyproxy")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log, config = internet.folder / "tinyproxy.log", internet.folder / "tinyproxy.conf"
    config.write_text(f'Port {port}\nListen 127.0.0.1\nBasicAuth me pass\nLogFile "{log}"\nLogLevel Info\n')
    with subprocess.Popen([program, "-d", "-c", config]) as process:
        try:
            wait_until(lambda: log.exists() and "Accepting connections" in log.read_text())
            yield f"127.0.0.1:{port}", log
        finally:
            process.kill()


@pytest.fixture(scope="module")
def company_yard(target, internet, tinyproxy):
    config = internet.config(proxy=f"http://me:pass@{tinyproxy[0]}", no_proxy=[".near.test"])
    with target.new_server(config) as server:
        yield server.client()


@pytest.fixture(params=["direct", "intercepted", "company proxy"])
def reach(request, target, site):
    """Gives a site, and a sandbox that may reach it. Afterwards it checks which way the traffic took."""
    company = request.param == "company proxy"
    yard = request.getfixturevalue("company_yard" if company else "online_yard")
    page = site("packages.test")
    yard.secrets.put("TOKEN", "t0ken-value", hosts=[page.authority])
    secrets = ["TOKEN"] if request.param == "intercepted" else []
    with yard.create(allow=[f"https://{page.authority}"], secrets=secrets) as box:
        yield page, box
    if company and page.requests:
        assert f"CONNECT 127.0.10.1:{page.port}" in request.getfixturevalue("tinyproxy")[1].read_text()


one_way = pytest.mark.parametrize("reach", ["intercepted"], indirect=True)


def test_curl(reach):
    page, box = reach
    assert output(curl(box, page.url)) == page.text


def test_nodes_fetch(reach):
    page, box = reach
    script = "fetch(process.argv[1]).then(r => r.text()).then(console.log)"
    assert output(box.exec([require_inside("node"), "-e", script, page.url])).strip() == page.text


def test_git(reach, tmp_path):
    page, box = reach
    (tmp_path / "README").write_text("cloned")
    git = [require_inside("git"), "-C", tmp_path, "-c", "user.name=t", "-c", "user.email=t@example.test"]
    for step in (["init", "-q"], ["add", "README"], ["commit", "-qm", "first"], ["update-server-info"]):
        subprocess.run([*git, *step], check=True)
    for path in filter(Path.is_file, (tmp_path / ".git").rglob("*")):
        page.files[f"/repo/{path.relative_to(tmp_path / '.git')}"] = path.read_bytes()
    assert output(box.exec(f"git clone -q {page.url}/repo && cat repo/README")) == "cloned"


def pip_in(box):
    """Not every Python has pip installed, but each carries a copy for `venv`, which starts slower."""
    if box.exec(["python3", "-c", "import pip"]).exit_code == 0:
        return "python3 -m pip"
    folders = (
        sysconfig.get_config_var("WHEEL_PKG_DIR"),
        f"{sysconfig.get_path('stdlib')}/ensurepip/_bundled",
    )
    wheel = next(path for folder in folders if folder for path in Path(folder).glob("pip-*.whl"))
    box.write_file(wheel.name, wheel.read_bytes())
    return f"python3 {wheel.name}/pip"


def test_pip(reach):
    page, box = reach
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny.py", "print('installed')")
        archive.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        archive.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("tiny-1.dist-info/RECORD", "")
    name = "tiny-1-py3-none-any.whl"
    page.files = {"/simple/tiny/": f'<a href="/{name}">{name}</a>'.encode(), f"/{name}": wheel.getvalue()}
    install = f"{pip_in(box)} install -q --disable-pip-version-check -i {page.url}/simple -t . tiny"
    assert output(box.exec(f"{install} && python3 -m tiny")) == "installed\n"


@one_way
def test_httpx(reach):
    page, box = reach
    library, packages = io.BytesIO(), Path(sysconfig.get_path("purelib"))
    with zipfile.ZipFile(library, "w") as archive:
        for name in ("httpx", "httpcore", "h11", "certifi", "idna"):
            for path in (packages / name).rglob("*.py"):
                archive.write(path, path.relative_to(packages))
    box.write_file("library.zip", library.getvalue())
    script = "import httpx, sys; print(httpx.get(sys.argv[1]).text)"
    result = box.exec(
        [Path(sys.base_prefix, "bin/python3").as_posix(), "-c", script, page.url],
        env={"PYTHONPATH": "library.zip"},
    )
    assert output(result).strip() == page.text


@one_way
def test_npm(reach):
    page, box = reach
    require_inside("npm")
    tarball = io.BytesIO()
    with tarfile.open(fileobj=tarball, mode="w:gz") as archive:
        manifest = b'{"name": "tiny", "version": "1.0.0"}'
        member = tarfile.TarInfo("package/package.json")
        member.size = len(manifest)
        archive.addfile(member, io.BytesIO(manifest))
    version = {"name": "tiny", "version": "1.0.0", "dist": {"tarball": f"{page.url}/tiny.tgz"}}
    index = {"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    page.files = {"/tiny": json.dumps(index).encode(), "/tiny.tgz": tarball.getvalue()}
    install = f"npm install --fetch-retries 0 --no-audit --no-update-notifier --registry {page.url} tiny"
    assert output(box.exec(f"{install} >&2 && cat node_modules/tiny/package.json")) == manifest.decode()


@one_way
def test_gos_client(reach, tmp_path):
    page, box = reach
    (tmp_path / "main.go").write_text(GO_CLIENT)
    env = {**os.environ, "CGO_ENABLED": "0", "GOTOOLCHAIN": "local", "GOPROXY": "off"}
    subprocess.run([require("go"), "build", "-o", "get", "main.go"], cwd=tmp_path, env=env, check=True)
    box.write_file("get", (tmp_path / "get").read_bytes(), mode=0o755)
    assert output(box.exec(["./get", page.url])) == page.text


@pytest.mark.parametrize("tls", [False, True])
def test_apt(online, site, tls):
    require_inside("apt-get")
    mirror, package = site("mirror.test", tls=tls), b"not really a package"
    mirror.files["/./tiny.deb"] = package
    mirror.files["/./Packages"] = (
        f"Package: tiny\nVersion: 1\nArchitecture: all\nFilename: ./tiny.deb\nSize: {len(package)}\n"
        f"SHA256: {hashlib.sha256(package).hexdigest()}\n"
    ).encode()
    box = online(allow=[mirror.url])
    # The root with no image has none of apt's own folders.
    result = box.exec(f"""set -e
        mkdir -p /etc/apt/apt.conf.d /var/lib/apt/lists/partial /var/cache/apt/archives/partial /var/lib/dpkg
        touch /var/lib/dpkg/status
        echo 'deb [trusted=yes] {mirror.url} ./' >/etc/apt/sources.list
        apt-get -qq update && apt-get -qq download tiny && cat tiny*.deb""")
    assert output(result) == package.decode()


def test_a_bare_host_means_ports_80_and_443(online, site):
    require_root("to serve on ports 80 and 443")
    address = f"127.0.10.{100 + os.getpid() % 150}"
    plain, secure = (
        site("bare.test", tls=False, address=address, port=80),
        site("bare.test", address=address, port=443),
    )
    box = online(allow=["bare.test"])
    for route in ("", "--noproxy '*'"):
        assert output(curl(box, route, "http://bare.test/ https://bare.test/")) == plain.text + secure.text
    assert len(plain.requests) == len(secure.requests) == 2


def test_the_company_proxy_carries_plain_http_and_skips_near_hosts(company_yard, tinyproxy, site):
    far, near = site("far.test", tls=False), site("wiki.near.test", tls=False)
    closed = site("closed.test", tls=False, address="127.0.11.1")
    with company_yard.create(network="open") as box:
        assert output(curl(box, far.url, near.url)) == far.text + near.text
        assert b"loopback address" in curl(box, closed.url).stdout
    assert [f":{page.port} " in tinyproxy[1].read_text() for page in (far, near, closed)] == [
        True,
        False,
        False,
    ]


def test_a_company_proxy_that_refuses_is_named_without_its_password(new_server, internet, tinyproxy, site):
    page = site("refused.test")
    server = new_server(internet.config(proxy=f"me:wr0ng@{tinyproxy[0]}"))
    box = server.client().create(allow=[page.authority])
    assert curl(box, page.url).exit_code != 0
    assert "wr0ng" not in logged(box, "egress_failed", "the company proxy answered 40")[0] + server.log


def test_a_company_proxy_can_be_left_to_resolve_names(new_server, internet, site):
    proxy = site("proxy.test")
    server = new_server(
        internet.config(proxy=f"https://me:p%40ss@{proxy.authority}", proxy_resolves_names=True)
    )
    box = server.client().create(allow=["outside.test"])
    seen = json.loads(output(curl(box, "http://outside.test/echo")))
    assert seen["path"] == "http://outside.test:80/echo"
    # Only the right login, bWU6cEBzcw==, is masked in this way.
    assert seen["headers"]["proxy-authorization"] == "Basic **********=="
    assert curl(box, "https://outside.test/").exit_code != 0
    assert logged(box, "egress_failed", "answered 501 for outside.test:443")
    assert not [name for name, _ in internet.resolver.asked if name == "outside.test"]
