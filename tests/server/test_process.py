"""Starting, configuring and stopping the server."""

import json
import sqlite3
import stat
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import sandyard
from harness import Server, wait_until
from sandyard.errors import InvalidArgument
from sandyard.v1.process_pb2 import Command, Input
from sandyard.v1.sandbox_service_pb2 import ExecRequest, WriteStdinRequest
from sandyard_conformance.probes import plain_stub
from sandyard_server.sandboxes.settings import SandboxSettings
from sandyard_server.settings import Settings


def refusal(server, *args, config=None):
    """The one line with which a second server, in a folder of its own, declines to start."""
    file = server.root / "other.toml"
    file.write_text(config or "")
    result = server.cli("serve", "--config", file, "--state-dir", server.root / "other", *args)
    assert result.returncode != 0 and b"Traceback" not in result.stderr
    return result.stderr.decode()


def test_it_is_healthy_private_and_logs_json(server):
    with grpc.insecure_channel(server.address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == reply.SERVING
    assert stat.S_IMODE(Path(server.address.removeprefix("unix://")).stat().st_mode) == 0o600
    assert not (server.state_dir / "sandyard.db").stat().st_mode & 0o077
    assert "listening" in [json.loads(line)["event"] for line in server.log.splitlines()]


def test_a_state_folder_and_a_socket_have_one_server(server, yard):
    assert f"process {server.pid}" in server.cli("serve").stderr.decode()
    assert "something else is there" in refusal(server, "--listen", server.address)
    assert yard.providers()


@pytest.mark.parametrize(
    ("args", "config", "named"),
    [
        (["--listen", "0.0.0.0:0"], "", "--insecure"),
        ([], "[sandboxs]\nmax_count = 1", "did you mean `sandboxes`"),
        ([], "[sandboxes]\nmax_cuont = 1", "sandboxes.max_cuont: unknown key"),
        ([], "[profiles.small]\nlimits.memory_mib = 1", "profiles.small: spec.limits.memory_mib"),
        ([], "[providers.nope]", "no provider `nope`"),
        ([], "listen = [", "not valid TOML"),
    ],
)
def test_bad_config_is_named(server, args, config, named):
    assert named in refusal(server, *args, config=config)


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    file = tmp_path / "config.toml"
    file.write_bytes(
        b'\xef\xbb\xbflog_level = "debug"\r\nlog_format = "json"\r\n'
        b"[sandboxes]\r\nmax_count = 5\r\nlog_mib = 2\r\n"
    )
    monkeypatch.setenv("SANDYARD_LOG_LEVEL", "warning")
    monkeypatch.setenv("SANDYARD_SANDBOXES__MAX_COUNT", "7")
    assert Settings(file, {}).general.log_level == "warning"
    settings = Settings(file, {"log_level": "error"})
    assert (settings.general.log_level, settings.general.log_format) == ("error", "json")
    section = settings.section("sandboxes", SandboxSettings)
    assert (section.max_count, section.log_mib) == (7, 2)


def test_a_secret_of_the_wrong_type_is_not_quoted():
    with pytest.raises(InvalidArgument, match="token") as error:
        Settings(None, {"token": ["hunter2-hunter2-hunter2"]})
    assert "hunter2" not in str(error.value)


def test_a_shutdown_ends_streams_and_leaves_their_commands_running(new_server):
    server = new_server()
    box = server.client().create()
    with plain_stub(server) as stub:
        command = Command(shell="while [ ! -e go ]; do sleep 0.1; done; echo done")
        call = stub.Exec(ExecRequest(sandbox=box.id, process_id="job", command=command))
        next(call)
        server.stop()
        with pytest.raises(grpc.RpcError) as error:
            list(call)
    assert (error.value.code(), server.process.returncode) == (grpc.StatusCode.UNAVAILABLE, 0)
    box = server.start().client().get(box.id)
    box.exec("touch go")
    assert box.attach("job").wait().stdout == b"done\n"


def test_what_has_no_record_is_removed_and_anothers_is_left(target, new_server, box):
    server = new_server()
    orphan = server.client().create()
    assert target.leftovers(server, orphan.id)
    server.stop()
    with sqlite3.connect(server.state_dir / "sandyard.db") as db:
        db.execute("DELETE FROM sandboxes")
    server.start()
    wait_until(lambda: not target.leftovers(server, orphan.id))
    assert box.exec("echo untouched").stdout == b"untouched\n"


def test_a_database_from_a_newer_release_is_refused_untouched():
    with Server() as server:
        server.stop()
        with sqlite3.connect(server.state_dir / "sandyard.db") as db:
            db.execute("INSERT INTO _sqlite_migrations VALUES (NULL, 'sandboxes', 'v99', '')")
        assert "newer Sandyard" in server.cli("serve").stderr.decode()
        with sqlite3.connect(server.state_dir / "sandyard.db") as db:
            db.execute("DELETE FROM _sqlite_migrations WHERE name = 'v99'")


def test_a_full_server_says_so_and_can_be_emptied(new_server):
    server = new_server({"sandboxes": {"max_count": 2}, "calls": {"max_open_per_tenant": 2}})
    yard = server.client()
    first, second = yard.create(), yard.create()
    with pytest.raises(sandyard.ResourceExhausted, match="full"):
        yard.create()
    with plain_stub(server) as stub:
        calls = [
            stub.Exec(ExecRequest(sandbox=first.id, command=Command(shell="sleep 300"))) for _ in range(2)
        ]
        for call in calls:
            next(call)
        with pytest.raises(sandyard.ResourceExhausted, match="calls open"):
            second.exec("true")
        first.delete()
        for call in calls:
            with pytest.raises(grpc.RpcError):
                list(call)
    assert yard.create().exec("echo room").stdout == b"room\n"


def test_input_that_nobody_reads_is_held_only_up_to_a_limit(new_server):
    server = new_server({"calls": {"max_open_mib_per_tenant": 16}})
    box = server.client().create()
    write = WriteStdinRequest(sandbox=box.id, input=Input(data=bytes(1_000_000)))
    with plain_stub(server) as stub:
        write.process_id = box.spawn("sleep 300", keep_stdin_open=True).id
        writes = [stub.WriteStdin.future(write) for _ in range(24)]
        refused = wait_until(lambda: [each for each in writes if each.done() and each.exception()], 20)
        assert "16 MiB" in refused[0].details() and len(refused) <= 8
        for each in writes:
            each.cancel()
        write.process_id = box.spawn("cat >/dev/null", keep_stdin_open=True).id
        wait_until(lambda: not stub.WriteStdin.future(write).exception(), 20, "room again")
