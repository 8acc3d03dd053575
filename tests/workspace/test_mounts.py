"""Workspace modes, host paths, named workspaces, Docker volumes and mount commands."""

import asyncio
import secrets
from pathlib import Path

import pytest

from harness import require_root
from sandyard import Aborted, FailedPrecondition, InvalidArgument, NotFound, PermissionDenied, Unsupported
from sandyard_conformance.probes import shell
from sandyard_server.providers.provider import Bind
from sandyard_server.workspace.mounts.host_paths import HostPaths

both = pytest.mark.targets("local", "docker")


def host_mounts(server):
    return [
        line
        for line in Path("/proc/self/mountinfo").read_text().splitlines()
        if str(server.root) in line and "/workspace/mounts/" in line
    ]


@both
def test_a_copy_a_read_only_bind_and_a_writable_bind(create, host_folder):
    (host_folder / "file").write_text("first")
    (host_folder / "link").symlink_to("/outside/the/root")
    copy = create(workspace={"copy_of": str(host_folder)})
    frozen = create(workspace={"host_path": str(host_folder)})
    live = create(
        workspace={"host_path": str(host_folder), "read_only": False}, mounts=[f"{host_folder}/file:/etc/one"]
    )
    shell(live, "printf second > file")
    live.write_file("made", b"x")
    shell(copy, "touch own")
    assert frozen.exec("touch new").exit_code != 0
    assert [box.read_file("file") for box in (copy, frozen)] == [b"first", b"second"]
    assert (live.read_file("/etc/one"), copy.stat("link").link_target) == (b"second", "/outside/the/root")
    live.delete()
    assert sorted(path.name for path in host_folder.iterdir()) == ["file", "link", "made"]


def test_host_paths_must_lie_under_the_operators_roots(server, create, host_root, host_folder, tmp_path):
    (host_folder / "away").symlink_to(tmp_path)
    for path in (tmp_path, host_folder / "away", f"{host_root}/..", f"{host_root}-twin"):
        for options in (
            {"mounts": [{"host_path": str(path), "path": "/m"}]},
            {"workspace": {"copy_of": str(path)}},
        ):
            with pytest.raises(PermissionDenied, match="host_roots"):
                create(**options)
    with pytest.raises(PermissionDenied, match="host_roots"):
        create(on=server.client(server.token("other")), mounts=[f"{host_folder}:/m"])
    for path in (host_root / "frozen", host_root):
        with pytest.raises(PermissionDenied, match="only for reading"):
            create(mounts=[f"{path}:/m:rw"])
    with pytest.raises(FailedPrecondition, match=r"mounts\[0\].host_path.*No such"):
        create(mounts=[f"{host_folder}/absent:/m"])
    for target in ("/", "/proc/x", "/run", "a/../../etc", "/a,b", "/a\nb"):
        with pytest.raises(InvalidArgument, match=r"mounts\[0\].path"):
            create(mounts=[{"host_path": str(host_folder), "path": target}])
    with pytest.raises(InvalidArgument, match="already has a source"):
        create(mounts=[f"{host_folder}:m", f"{host_folder}:/workspace//m/"])

    (host_folder / "swapped").mkdir()
    box = create(mounts=[f"{host_folder}/swapped:/m"])
    box.stop()
    (host_folder / "swapped").rmdir()
    (host_folder / "swapped").symlink_to(tmp_path)
    with pytest.raises(PermissionDenied, match="host_roots"):
        box.start()


async def test_a_swap_during_the_bind_is_noticed_even_if_it_is_swapped_back(tmp_path):
    (source := tmp_path / "project" / "data").mkdir(parents=True)
    paths = HostPaths([], tmp_path / "state")
    paths.hold("writer", [source.parent])
    for swap in (False, True):
        await paths.before_bind("reader", [Bind(source, "/m", read_only=True)])
        await asyncio.sleep(0.05)  # File times are coarse.
        if swap:
            source.rename(source.with_name("aside")).rename(source)
            with pytest.raises(Aborted, match="data"):
                await paths.after_bind("reader")
        else:
            await paths.after_bind("reader")


@both
def test_a_named_workspace_outlives_sandboxes_and_is_the_tenants_own(server, yard, create):
    name, other = f"w-{secrets.token_hex(4)}", server.client(server.token("other"))
    first = create(workspace=name)
    shell(first, "mkdir locked; echo kept > locked/file; chmod 500 locked")
    first.delete()
    second = create(mounts=[f"workspace:{name}:/data:ro"])
    assert (second.read_file("/data/locked/file"), second.exec("touch /data/x").exit_code) == (b"kept\n", 1)
    assert [list(each.sandbox_ids) for each in yard.workspaces.list() if each.name == name] == [[second.id]]

    with pytest.raises(NotFound):
        other.workspaces.delete(name)
    with create(on=other, workspace=name) as stranger:
        assert stranger.list_dir() == []
    second.stop()
    with pytest.raises(FailedPrecondition, match=second.id):
        yard.workspaces.delete(name)
    second.delete()
    yard.workspaces.delete(name)
    yard.workspaces.delete(name, missing_ok=True)
    assert name not in [each.name for each in yard.workspaces.list()]
    assert list(server.state_dir.glob("workspace/named/*/locked")) == []


@pytest.mark.targets("docker")
def test_volumes_are_the_tenants_own_and_take_only_allowed_options(server, create, host_folder):
    shell(first := create(mounts=["volume:cache:/cache"]), "echo kept > /cache/file")
    first.delete()
    assert create(mounts=["volume:cache:/cache:ro"]).read_file("/cache/file") == b"kept\n"
    with create(on=server.client(server.token("other")), mounts=["volume:cache:/cache"]) as stranger:
        assert stranger.list_dir("/cache") == []

    def mounted(**volume):
        return create(mounts=[{"path": "/v", "volume": {"name": "small", **volume}}])

    box = mounted(options={"type": "tmpfs", "device": "tmpfs", "o": "size=3m"})
    assert shell(box, "df -k --output=size /v").split()[-1] == "3072"
    with pytest.raises(PermissionDenied, match=r"options\[device\]"):
        mounted(options={"type": "none", "device": str(host_folder), "o": "bind"})
    with pytest.raises(InvalidArgument, match=r"options\[o\].*comma"):
        mounted(options={"o": "size=3m,bind"})
    with pytest.raises(PermissionDenied, match="driver"):
        mounted(driver="sshfs")


def test_a_provider_without_volumes_refuses_them(create):
    with pytest.raises(Unsupported, match="volumes"):
        create(mounts=["volume:cache:/cache"])


def command(name, path, **source):
    return {"path": path, "read_only": False, "command": {"name": name, **source}}


@both
def test_a_mount_command_runs_at_each_start_and_is_undone(server, yard, create):
    require_root("to mount a tmpfs")
    yard.secrets.put("filer", "open sesame")
    scratch = command("scratch", "/s", options={"size": "2m"}, credentials={"token": "filer"})
    box = create(mounts=[scratch])
    assert shell(box, "touch /s/x; cat /s/token") == "open sesame"
    box.stop()
    assert host_mounts(server) == []
    box.start()
    assert [entry.name for entry in box.list_dir("/s")] == ["token"]
    box.delete()

    for name, pattern in (("broken", "no route to the filer"), ("idle", "mounted nothing")):
        with pytest.raises(FailedPrecondition, match=rf"mounts\[1\].*{pattern}"):
            create(mounts=[scratch, command(name, "/t")])
        assert (host_mounts(server), list(server.state_dir.glob("workspace/mounts/*"))) == ([], [])


def test_a_mount_command_takes_only_what_the_operator_allows(yard, create):
    yard.secrets.put("elsewhere", "value", hosts=["api.test"])
    for error, pattern, options, credentials in [
        (InvalidArgument, "comma", {"size": "2m,exec"}, {"token": "filer"}),
        (InvalidArgument, "newline", {"size": "2m\n"}, {"token": "filer"}),
        (PermissionDenied, "match", {"size": "$(id)"}, {"token": "filer"}),
        (PermissionDenied, "mountpoint", {"size": "2m", "mountpoint": "/x"}, {"token": "filer"}),
        (InvalidArgument, "needs `size`", {}, {"token": "filer"}),
        (InvalidArgument, "credentials", {"size": "2m"}, {}),
        (NotFound, "absent", {"size": "2m"}, {"token": "absent"}),
        (PermissionDenied, "is bound", {"size": "2m"}, {"token": "elsewhere"}),
    ]:
        with pytest.raises(error, match=pattern):
            create(mounts=[command("scratch", "/s", options=options, credentials=credentials)])
    with pytest.raises(PermissionDenied, match="not offered"):
        create(mounts=[command("nfs", "/s")])
