"""What a sandbox's container is, and what its workload cannot change."""

import pytest

from harness import images, wait_until
from sandyard import FailedPrecondition, Unsupported
from sandyard.v1.sandbox_pb2 import END_REASON_LOST, END_REASON_OUT_OF_MEMORY, SANDBOX_STATE_FAILED

everywhere = pytest.mark.targets("docker", "docker-remote", "docker-gvisor")
GUEST = "/dev/sandyard/sandyard-guest"


@everywhere
def test_the_trial_finds_what_each_daemon_lacks(target, capabilities):
    expected = {
        "docker": {"host_mounts", "process_limit", "out_of_memory_report"},
        "docker-remote": {"process_limit", "out_of_memory_report"},
        "docker-gvisor": {"host_mounts"},
    }
    in_doubt = {"host_mounts", "process_limit", "out_of_memory_report", "docker_engine"}
    assert capabilities & in_doubt == expected[target.name]


@pytest.mark.targets("docker", "docker-remote")
def test_the_socket_is_shared_only_where_files_are(target, box):
    processes = box.exec(["ps", "-eo", "args"]).stdout
    assert (b"sandyard-guest relay" in processes) == target.remote


@pytest.mark.targets("docker-gvisor")
def test_the_configured_runtime_runs_it(create):
    assert b"gVisor" in create(isolation=["user_space_kernel"]).exec(["dmesg"]).stdout
    with pytest.raises(Unsupported, match="user_space_kernel"):
        create(isolation=["container"])


@pytest.mark.targets("docker")
def test_a_container_is_unprivileged_labelled_and_holds_no_variable(create, inspect):
    box = create(env={"PRIVATE": "value-4711"})
    status = dict(
        line.split(":\t") for line in box.exec("cat /proc/self/status").stdout.decode().splitlines()
    )
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
    net_raw, sys_admin, mknod = 1 << 13, 1 << 21, 1 << 27
    assert int(status["CapBnd"], 16) & (net_raw | sys_admin | mknod) == 0
    assert box.exec("ls /sys/class/net").stdout == b"lo\n"
    container = inspect(box)
    assert container["Config"]["Labels"]["sandyard.sandbox"] == box.id
    assert container["Config"]["Labels"]["sandyard.server"] in container["Name"]
    assert "value-4711" not in str(container)


@everywhere
def test_root_cannot_replace_the_guest_or_its_socket(create):
    box = create()
    for attempt in (
        f"echo x >{GUEST}",
        f"rm {GUEST}",
        "mv /dev/sandyard /dev/other",
        "ln -s /tmp/elsewhere /dev/sandyard-socket/guest.sock",
    ):
        assert box.exec(attempt).exit_code != 0, attempt
    box.stop()
    box.start()
    assert box.exec("echo ok").stdout == b"ok\n"


@pytest.mark.targets("docker")
def test_a_symlink_cannot_steer_a_mount_over_the_guest(create):
    box = create(mounts=[{"path": "/data/in", "volume": {"name": "steered"}}])
    assert box.exec("mv /data /old && mkdir /data && ln -s /dev/sandyard /data/in").exit_code == 0
    box.stop()
    with pytest.raises(FailedPrecondition, match="/data/in"):
        box.start()


@everywhere
def test_a_read_only_root_keeps_its_writable_folders_across_a_stop(target, server, create):
    volumes = len(target.daemon.volumes())
    box = create(read_only_root=True, user="4321", cwd="/srv/new")
    assert box.exec("pwd; echo a >/workspace/a; echo b >/tmp/b").stdout == b"/srv/new\n"
    assert b"Read-only" in box.exec("touch /usr/x", user="root").stderr
    assert box.exec("echo 127.0.0.9 extra >>/etc/hosts; touch /run/sandyard/x", user="root").exit_code == 0
    box.stop()
    box.start()
    assert box.exec("cat /workspace/a /tmp/b").stdout == b"a\nb\n"
    assert box.exec("getent hosts localhost").exit_code == 0
    box.delete()
    assert not target.leftovers(server, box.id)
    assert len(target.daemon.volumes()) == volumes


@pytest.mark.targets("docker")
def test_the_images_own_start_up_settings_are_not_acted_on(target, create, inspect):
    settings = {"Volumes": {"/data": {}}, "StopSignal": "SIGWINCH", "Healthcheck": {"Test": ["CMD", "false"]}}
    image = images.derive(images.busybox(), "sandyard.test/fussy:1", Entrypoint=["false"], **settings)
    target.daemon.load(image.archive)
    box = create(image=image.tag)
    container = inspect(box)
    assert "Health" not in container["State"]
    (volume,) = [mount["Name"] for mount in container["Mounts"] if mount["Destination"] == "/data"]
    box.stop()
    assert inspect(box)["State"]["ExitCode"] == 0
    box.delete()
    assert volume not in [each["Name"] for each in target.daemon.volumes()]


@pytest.mark.targets("docker", "docker-remote")
def test_150_open_commands_do_not_block_a_delete(target, server, create):
    box, other = create(), create()
    processes = [box.spawn(["sleep", "600"]) for _ in range(150)]
    assert len(box.processes()) == len(processes)
    other.delete()
    box.delete()
    assert not target.leftovers(server, box.id)


@pytest.mark.targets("docker-gvisor")
def test_a_sandbox_that_is_killed_whole_for_memory_says_so(create):
    box = create(memory_mib=128)
    box.spawn(["python3", "-c", "b = b'x' * (600 << 20)"])
    wait_until(lambda: box.refresh().state == SANDBOX_STATE_FAILED)
    assert box.info.ending.reason == END_REASON_OUT_OF_MEMORY


@pytest.mark.targets("docker-gvisor")
def test_a_kill_ends_an_orphan_that_has_set_its_own_limits(box):
    limits = "ulimit -m 1000; ulimit -n 100; ulimit -n >/tmp/limit"
    process = box.spawn(
        ["bash", "-c", f"( ({limits}; exec setsid sleep 987) & ); touch /tmp/left; sleep 600"]
    )
    orphans = "grep -l '98[7]' /proc/[0-9]*/cmdline | xargs -r grep -L 'ulimi[t]'"
    wait_until(lambda: box.exists("/tmp/left") and box.exec(orphans).stdout)
    process.kill()
    process.wait()
    assert (box.exec(orphans).stdout, box.read_file("/tmp/limit")) == (b"", b"100\n")


@pytest.mark.targets("docker")
def test_a_killed_container_is_failed_and_starts_again(target, box):
    box.exec("echo kept >/workspace/a")
    target.daemon.api.post(f"/containers/{box.info.provider_ref}/kill").raise_for_status()
    wait_until(lambda: box.refresh().state == SANDBOX_STATE_FAILED)
    assert (box.info.ending.reason, box.info.ending.message) == (END_REASON_LOST, "its container was killed")
    box.start()
    assert box.exec("cat /workspace/a").stdout == b"kept\n"
