"""The root file system, with and without an image, and what is bound into it."""

import os
import sys

import pytest

from harness import images
from sandyard import InvalidArgument, SandyardError
from sandyard_conformance.probes import shell


def test_python_and_the_hosts_tools_work_with_no_image(make):
    box = make()
    code = "import ssl, socket, sys; socket.gethostbyname(socket.gethostname()); print(sys.version)"
    for name in ("python", "python3"):
        assert shell(box, [name, "-c", code]).strip() == sys.version
    assert shell(box, "echo a b | awk '{print $2}'; whoami; pwd") == "b\nroot\n/workspace\n"


def test_a_read_only_root_leaves_the_scratch_folders_writable(make):
    box = make(read_only_root=True, cwd="/srv/job")
    assert shell(box, "touch /workspace/a /tmp/a /dev/shm/a; pwd") == "/srv/job\n"
    for path in ("/a", "/etc/a", "/dev/a", "/var/tmp/a"):
        assert b"Read-only" in box.exec(["touch", path]).stderr


def test_an_images_workspace_is_the_sandboxs_first_content(make, load):
    box = make(image=load("seeded", images.file("workspace/src/main.c", "int x;")))
    assert shell(box, "mv src lib; cat lib/main.c") == "int x;"
    box.stop()
    box.start()
    assert shell(box, "ls") == "lib\n"


def test_an_images_links_lead_nowhere_on_the_host(host, make, load):
    outside, source = host.folder(0o777), host.folder()
    links = [
        images.symlink(name, str(outside)) for name in ("proc", "dev", "tmp", "workspace", "run", "data")
    ]
    image = load("links", *links)
    shell(make(image=image), "touch /tmp/a /workspace/a /run/a; test -c /dev/null")
    for options in ({"cwd": "/data/job"}, {"mounts": [f"{source}:/data/mounted"]}):
        with pytest.raises(InvalidArgument, match=r"/data/.*No such file"):
            make(image=image, **options)
    assert list(outside.iterdir()) == []


def test_a_bad_user_or_cwd_is_named(host, make):
    with pytest.raises(InvalidArgument, match=r"spec\.cwd.*Not a directory"):
        make(cwd="/etc/passwd/below")
    with pytest.raises(InvalidArgument, match=r"spec\.cwd.*Read-only"):
        make(cwd="/usr/made-by-a-test")
    if host.can("multiple_users"):
        with pytest.raises(InvalidArgument, match=r"spec\.user.*no user ada"):
            make(user="ada")
        with pytest.raises(InvalidArgument, match=r"spec\.user.*go up to 65535"):
            make(user="70000")


def test_a_bind_is_usable_and_its_files_keep_their_owner_on_the_host(host, make):
    folder = host.folder(0o700)
    (folder / "old").write_text("old")
    host.own(folder / "old").chmod(0o600)
    # Only root can map a mount's ids to a user other than sandbox root.
    box = make(
        user="1234" if host.uid == 0 else "", mounts=[f"{folder}:/data:rw", f"{folder}/old:/etc/one:ro"]
    )
    assert shell(box, "echo new >/data/new; cat /data/old /etc/one") == "oldold"
    assert (folder / "new").stat().st_uid == host.uid
    assert b"Read-only" in box.exec("echo x >/etc/one").stderr


def test_a_source_that_has_become_a_link_is_not_followed(host, make, tmp_path):
    folder = host.folder()
    box = make(mounts=[f"{folder}:/data"])
    box.stop()
    folder.rmdir()
    os.symlink(tmp_path, folder)
    with pytest.raises(SandyardError, match=r"symlink|host_roots"):
        box.start()


def test_a_target_that_leads_into_proc_is_refused(host, make, load):
    image = load("to-proc", images.symlink("data", "/proc/sys"))
    with pytest.raises(InvalidArgument, match="cannot mount at /data"):
        make(image=image, mounts=[f"{host.folder()}:/data"])
