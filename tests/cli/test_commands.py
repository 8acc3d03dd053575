"""The commands that manage things."""

import functools
import io
import json
import signal
import socket
import tarfile
import urllib.request

from harness import images, wait_until
from harness.registry import Registry
from sandyard_conformance.relay import Relay


def test_a_sandboxs_life(cli, yard):
    flags = ["--name", "life", "-l", "cli=life", "-l", "odd=a\x1b[2J", "--ttl", "1h30m"]
    made = cli("create", *flags, "--", "sh", "-c", "echo hello; exec sleep 600")
    box = yard.get("life")
    assert (made, box.info.spec.ttl.seconds) == (f"{box.id}\n", 5400)
    cli("update", "life", "--label", "more=1")
    header, row = cli("ls", "-l", "cli=life").splitlines()
    assert row[header.index("STATE") :].startswith("running") and row.endswith(r"more=1,odd=a\x1b[2J")
    (usage,) = json.loads(cli("top", "--json", "--interval", "0.1", "-l", "cli=life"))
    assert usage["id"] == box.id
    cli("stop", "life")
    assert cli("logs", "life", says="stopped") == "hello\n"
    cli("start", "life")
    assert json.loads(cli("inspect", "life"))["generation"] == 2
    cli("rm", "unknown-one", "life", code=1, says="unknown-one")
    assert json.loads(cli("ls", "--json", "-l", "cli=life")) == []


def test_mistakes_take_one_line(cli):
    cli("crate", code=2, says="Did you mean `create`?")
    cli("create", "--memory", "lots", code=1, says="--memory")
    cli("--token", "wrong", "ls", code=1, says="SANDYARD_TOKEN")
    cli("exec", "no-such-box", "true", code=125, says="no-such-box")


def test_cp_behaves_like_cp(server, cli, box, tmp_path):
    (tmp_path / "project/sub").mkdir(parents=True)
    (tmp_path / "project/sub/run.sh").write_text("#!/bin/sh\necho ran")
    (tmp_path / "project/sub/run.sh").chmod(0o755)
    cli("cp", tmp_path / "project", f"{box.id}:")
    cli("cp", tmp_path / "project/sub/run.sh", f"{box.id}:new/")
    cli("cp", "-", f"{box.id}:project/piped", input=b"from stdin")
    assert box.exec("project/sub/run.sh; new/run.sh; ln -s /tmp project/out").stdout == b"ran\nran\n"
    (back := tmp_path / "back").mkdir()
    cli("cp", f"{box.id}:project/.", back, says="left out out")
    cli("cp", f"{box.id}:new/run.sh", back)
    assert sorted(path.name for path in back.iterdir()) == ["piped", "run.sh", "sub"]
    with tarfile.open(fileobj=io.BytesIO(server.cli("cp", f"{box.id}:project", "-").stdout)) as archive:
        assert archive.extractfile("piped").read() == b"from stdin"
    cli("cp", tmp_path / "absent", f"{box.id}:x", code=1, says="absent: No such file")


def test_a_long_transfer_shows_a_bar_on_a_terminal(server, on_terminal, box, tmp_path):
    box.exec("head -c 4000000 /dev/zero >big")
    with Relay(server, bytes_per_second=3 << 20) as relay:
        process = on_terminal("cp", "--address", relay.address, f"{box.id}:big", tmp_path)
        on_terminal.terminal.expect("/3.8 MiB")
        assert process.wait(60) == 0


def test_manifests_and_patches(cli, box, tmp_path):
    (tmp_path / "m.toml").write_text('[[entries]]\npath = "a.txt"\ntext = "old\\n"\n')
    cli("apply", box.id, tmp_path / "m.toml")
    patch = "\ufeff*** Begin Patch\n*** Update File: a.txt\n@@\n-old\n+new\n*** End Patch\n"
    assert cli("patch", box.id, input=patch.encode()) == "update a.txt\n"
    assert box.read_file("a.txt") == b"new\n"


def test_snapshots_and_forks(cli, yard, box, tmp_path):
    box.write_file("note", "kept")
    saved = cli("snapshot", box.id, "--scope", "workspace").strip()
    assert cli("snapshot", "ls", "-q", box.id) == f"{saved}\n"
    cli("snapshot", "export", saved, tmp_path / "export")
    imported = cli("snapshot", "import", input=(tmp_path / "export").read_bytes()).strip()
    assert cli("run", "--snapshot", imported, "cat", "note") == "kept"
    copies = cli("fork", box.id, "2").split()
    assert [yard.get(copy).read_file("note") for copy in copies] == [b"kept"] * 2
    cli("rm", *copies)


def test_a_secret_comes_from_stdin_or_a_prompt_and_never_from_an_argument(cli, on_terminal, create):
    assert cli("secret", "put", "PIPED", input=b"\xef\xbb\xbfpiped-value\r\n") == "PIPED\n"
    process = on_terminal("secret", "put", "TYPED")
    on_terminal.terminal.expect("Value of TYPED")
    on_terminal.terminal.type("typed-value\r")
    assert "typed-value" not in on_terminal.terminal.expect("TYPED")
    assert process.wait(60) == 0
    assert create(secrets=["PIPED", "TYPED"]).exec('test "$PIPED $TYPED" = "piped-value typed-value"').ok
    cli("secret", "put", "SPACED", input=b"pasted-value \n", says="white space")
    cli("secret", "put", "OTHER", "a-value", code=1, says="must not be an argument")
    assert {"PIPED", "TYPED"} <= set(cli("secret", "ls", "-q").split())


def test_expose_forwards_until_interrupted(cli, launch, box):
    box.write_file("page", "served")
    next(box.spawn("python3 -u -m http.server 8000 --bind 127.0.0.1"))
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    process = launch("expose", box.id, 8000)
    address = process.stdout.readline().decode().strip()
    assert fetch(f"http://{address}/page", timeout=60).read() == b"served"
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", int(address.rpartition(":")[2])))
    url = cli("expose", box.id, 8000, "--url").strip()
    assert fetch(f"{url}page", timeout=60).read() == b"served"
    cli("unexpose", box.id, cli("ports", box.id, "-q").strip())
    assert box.exposures() == []


def test_the_operators_commands(cli, new_server, tmp_path):
    own = new_server({"profiles": {"small": {"labels": {"kind": "small"}}}})
    cli = functools.partial(cli, env=own.env)
    token = cli("token", "create", "--tenant", "acme", "--role", "read-only").strip()
    assert own.client(token).list() == []
    cli("token", "revoke", cli("token", "ls", "-q").strip())
    wait_until(lambda: "RevokeToken" in cli("audit", "-n", "1"), 30, "the audit entry")
    cli("pool", "set", "small", "1")
    wait_until(lambda: own.client().admin.pools()[0].ready, 60, "the pool to fill")
    assert "1/1" in cli("pool", "ls")
    box = own.client().create(ttl=600)
    assert box.id in cli("reap", "--dry-run", "--within", "20m")
    assert ["pty", "yes"] in [line.split()[:2] for line in cli("providers").splitlines()]
    cli("backup", tmp_path / "backup")
    cli("restore", tmp_path / "backup", "--state-dir", tmp_path / "restored")
    assert any((tmp_path / "restored").iterdir())


def test_images(cli, new_server, tmp_path):
    image = images.static()
    with Registry(tmp_path / "registry") as registry:
        listed = {"registries": {registry.address: {"plain_http": True}}}
        own = new_server({"providers": {"local": {"images": listed}}})
        cli = functools.partial(cli, env=own.env)
        assert cli("image", "pull", registry.push(image, "cli/pulled:1")) == f"{image.id}\n"
    assert image.id in cli("image", "prune", says="freed")
    cli("image", "load", input=b"not an archive", code=1, says="archive")
    assert cli("image", "load", image.archive, "--name", "cli/hello:1") == f"{image.id}\n"
    assert cli("run", "--image", "cli/hello:1", "/hello", "there").split() == ["hello", "there"]
    cli("image", "rm", image.tag)
    assert cli("image", "ls").split()[-1] == "cli/hello:1"


def test_top_and_watch_go_on_until_interrupted(on_terminal, launch, box, capabilities):
    top, watch = on_terminal("top", "--interval", "0.1"), launch("watch", box.id, "--json")
    on_terminal.terminal.expect(box.id)
    if "stats" in capabilities:
        on_terminal.terminal.expect("%")
    top.send_signal(signal.SIGINT)
    on_terminal.terminal.expect("\x1b[?1049l")  # Leaves the alternate screen.
    assert json.loads(watch.stdout.readline())["kind"] == "ready"
    box.mkdir("made")
    assert json.loads(watch.stdout.readline()) == {"kind": "created", "path": "made", "is_directory": True}
    watch.send_signal(signal.SIGINT)
    assert (top.wait(60), watch.wait(60), watch.stderr.read()) == (130, 130, b"")


def test_a_slow_create_shows_progress_and_ctrl_c_undoes_it(on_terminal, new_server):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        registry = f"127.0.0.1:{silent.getsockname()[1]}"
        own = new_server(
            {"providers": {"local": {"images": {"registries": {registry: {"plain_http": True}}}}}}
        )
        process = on_terminal("create", "--address", own.address, "--image", f"{registry}/slow:1")
        on_terminal.terminal.expect("/slow:1")
        on_terminal.terminal.type("\x03")
        assert process.wait(60) == 130
        assert own.client().count() == 0
