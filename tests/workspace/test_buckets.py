"""Buckets, through a real rclone against MinIO and Azurite."""

import base64
import hmac
import json
import os
import random
import secrets
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode

import pytest

from harness import require, require_root, wait_until
from sandyard import FailedPrecondition, InvalidArgument, PermissionDenied, ProviderError
from sandyard.v1.sandbox_service_pb2 import StopSandboxRequest
from sandyard.v1.workspace_pb2 import BucketSource
from sandyard_conformance.probes import shell
from sandyard_server.workspace.mounts import stores

KEY_ID, KEY = "tester", "minio-key-5c1e9b"
AZURE_KEY = base64.b64encode(b"azure-key-for-these-tests").decode()
PAIR = {"access_key_id": "id", "secret_access_key": "key"}


class Store:
    def __init__(self, process, endpoint, options):
        self.process, self.endpoint = process, endpoint
        self._env = {f"RCLONE_CONFIG_S_{key.upper()}": value for key, value in options.items()}

    def rclone(self, *args, content=None):
        command = [require("rclone"), "--config=", "--quiet", *args]
        return subprocess.run(
            command, env=self._env, input=content, stdout=subprocess.PIPE, check=True
        ).stdout

    def new_bucket(self):
        name = f"b-{secrets.token_hex(4)}"
        self.rclone("rcat", f"s:{name}/in/given.txt", content=b"given")
        return name


@contextmanager
def listening(command_for, env, folder):
    require("fusermount3")
    require_root("to let other users into a FUSE mount")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {"PATH": os.environ["PATH"] + ":/opt/sandyard-tools/bin", "HOME": str(folder), **env}
    with subprocess.Popen(command_for(port), env=env, cwd=folder, stdout=subprocess.DEVNULL) as process:

        def answers():
            assert process.poll() is None
            with socket.socket() as client:
                return client.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_until(answers, 120)
            yield process, f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    program = require("minio")
    env = {
        "MINIO_ROOT_USER": KEY_ID,
        "MINIO_ROOT_PASSWORD": KEY,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    folder = tmp_path_factory.mktemp("minio")
    with listening(
        lambda port: [program, "server", "--quiet", f"--address=127.0.0.1:{port}", "data"], env, folder
    ) as (process, url):
        yield Store(
            process,
            url,
            {
                "type": "s3",
                "provider": "Minio",
                "endpoint": url,
                "access_key_id": KEY_ID,
                "secret_access_key": KEY,
            },
        )


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    command = [
        require("azurite-blob"),
        "--disableTelemetry",
        "--inMemoryPersistence",
        "--skipApiVersionCheck",
    ]
    env, folder = {"AZURITE_ACCOUNTS": f"yard:{AZURE_KEY}"}, tmp_path_factory.mktemp("azurite")
    with listening(lambda port: [*command, "--blobPort", str(port)], env, folder) as (process, url):
        yield Store(
            process,
            f"{url}/yard",
            {"type": "azureblob", "account": "yard", "key": AZURE_KEY, "endpoint": f"{url}/yard"},
        )


def s3(yard, minio, name, path="/b", read_only=None, **more):
    yard.secrets.put("id", KEY_ID)
    yard.secrets.put("key", KEY)
    bucket = {"kind": "s3", "name": name, "endpoint": minio.endpoint, "credentials": PAIR, **more}
    return {"path": path, "read_only": read_only, "bucket": bucket}


def rclones(server):
    """The id of each rclone of this server, with all that a process list can show of it."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"--cache-dir={server.state_dir}".encode() in (shown := (process / "cmdline").read_bytes()):
                found[int(process.name)] = shown + (process / "environ").read_bytes()
    return found


def assert_nothing_is_left(server):
    assert f"{server.state_dir}/workspace" not in Path("/proc/self/mountinfo").read_text()
    assert (rclones(server), list(server.state_dir.glob("workspace/mounts/*"))) == ({}, [])


@pytest.mark.targets("local", "docker")
def test_writes_reach_the_bucket_before_a_stop_or_delete_returns(server, yard, create, minio, stored_by):
    name, content = minio.new_bucket(), random.Random(5).randbytes(3 << 20)
    mounts = [s3(yard, minio, name, prefix="/in/", read_only=False)]
    box = create(user="1234", mounts=mounts)
    assert shell(box, "cat /b/given.txt; test ! -e /dev/fuse") == "given"
    box.write_file("/b/deep/large", content)
    shell(
        box,
        "(echo unclosed; touch /tmp/written; sleep 600) > /b/open &"
        " until [ -e /tmp/written ]; do sleep 0.05; done",
    )
    (shown,) = rclones(server).values()
    assert (KEY.encode() in shown, stored_by(server, KEY.encode())) == (False, [])
    box.stop()
    assert_nothing_is_left(server)
    assert minio.rclone("cat", f"s:{name}/in/deep/large") == content
    assert minio.rclone("cat", f"s:{name}/in/open") == b"unclosed\n"

    box.start()
    shell(box, "cp /b/open /b/last")
    box.delete()
    assert minio.rclone("cat", f"s:{name}/in/last") == b"unclosed\n"
    assert_nothing_is_left(server)


def test_a_bucket_is_read_only_by_default_and_r2_and_gcs_speak_s3(yard, create, minio):
    name = minio.new_bucket()
    box = create(mounts=[s3(yard, minio, name, kind, kind=kind) for kind in ("r2", "gcs")])
    assert shell(box, "cat r2/in/given.txt gcs/in/given.txt") == "givengiven"
    assert b"Read-only" in box.exec("touch r2/x").stderr


def test_a_mount_that_fails_undoes_the_earlier_ones(server, yard, create, minio):
    name = minio.new_bucket()
    yard.secrets.put("wrong", "not-the-key")
    yard.secrets.put("bound", KEY, hosts=["s3.test"])
    yard.secrets.put("lines", "a\nendpoint = b")
    with socket.create_server(("127.0.0.2", 0)) as closed:
        for error, pattern, changes in [
            (
                FailedPrecondition,
                "SignatureDoesNotMatch",
                {"credentials": PAIR | {"secret_access_key": "wrong"}},
            ),
            (FailedPrecondition, "cannot mount absent", {"name": "absent"}),
            (FailedPrecondition, "cannot mount absent", {"name": "absent", "prefix": "new"}),
            (FailedPrecondition, "newline", {"credentials": PAIR | {"secret_access_key": "lines"}}),
            (PermissionDenied, "not bound", {"credentials": PAIR | {"secret_access_key": "bound"}}),
            (PermissionDenied, r"127\.0\.0\.2", {"endpoint": f"http://127.0.0.2:{closed.getsockname()[1]}"}),
        ]:
            good, bad = s3(yard, minio, name), s3(yard, minio, name, "/c", read_only=False)
            bad["bucket"] |= changes
            with pytest.raises(error, match=pattern):
                create(mounts=[good, bad] if "Signature" in pattern else [bad])
            assert_nothing_is_left(server)
        closed.setblocking(False)
        with pytest.raises(BlockingIOError):
            closed.accept()


def test_a_mount_and_its_writes_survive_the_server_rclone_and_the_store(new_server, config, create, minio):
    server = new_server(config | {"workspace": config["workspace"] | {"flush_seconds": 2}})
    yard, name = server.client(), minio.new_bucket()
    box = create(on=yard, mounts=[s3(yard, minio, name, read_only=False)])
    server.restart()
    assert shell(box, "cat /b/in/given.txt; echo one > /b/one") == "given"

    minio.process.send_signal(signal.SIGSTOP)
    try:
        shell(box, "echo two > /b/two")
        with pytest.raises(ProviderError, match="not in the bucket yet"):
            rpc = yard.rpc
            rpc.call(rpc.sandboxes.StopSandbox, StopSandboxRequest(sandbox=box.id), repeatable=False)
        server.kill()
        for pid in rclones(server):
            os.kill(pid, signal.SIGKILL)
    finally:
        minio.process.send_signal(signal.SIGCONT)
    server.config["workspace"]["flush_seconds"] = 120
    server.start()
    box.delete()
    assert minio.rclone("cat", f"s:{name}/one") + minio.rclone("cat", f"s:{name}/two") == b"one\ntwo\n"
    assert_nothing_is_left(server)


def test_azure_blob_with_a_key_and_with_a_shared_signature(yard, create, azurite):
    name = azurite.new_bucket()
    fields = {"sp": "rl", "se": "2099-01-01T00:00:00Z", "sv": "2019-12-12", "sr": "c"}
    signed = "\n".join(
        [fields["sp"], "", fields["se"], f"/blob/yard/{name}", "", "", "", fields["sv"], "c", *[""] * 6]
    )
    signature = base64.b64encode(hmac.digest(base64.b64decode(AZURE_KEY), signed.encode(), "sha256"))
    yard.secrets.put("azure", AZURE_KEY)
    yard.secrets.put("sas", "?" + urlencode(fields | {"sig": signature}))
    bucket = {"kind": "azure_blob", "name": name, "account": "yard", "endpoint": azurite.endpoint}
    box = create(
        mounts=[
            {
                "path": "/key",
                "read_only": False,
                "bucket": bucket | {"prefix": "new", "credentials": {"account_key": "azure"}},
            },
            {"path": "/sas", "bucket": bucket | {"credentials": {"sas_token": "sas"}}},
        ]
    )
    shell(box, "cp /sas/in/given.txt /key/copy")
    box.delete()
    assert azurite.rclone("cat", f"s:{name}/new/copy") == b"given"

    yard.secrets.put("sas", urlencode(fields | {"sig": "forged/signature="}))
    with pytest.raises(FailedPrecondition, match="cannot mount") as caught:
        create(mounts=[{"path": "/sas", "bucket": bucket | {"credentials": {"sas_token": "sas"}}}])
    assert "forged" not in str(caught.value)


@pytest.mark.parametrize(
    ("pattern", "changes"),
    [
        ("has access_key_id but not secret_access_key", {"credentials": {"access_key_id": "id"}}),
        ("credentials: must be one of", {"credentials": {"password": "id"}}),
        ("region.*newline", {"region": "a\nendpoint = b"}),
        ("region", {"region": "host.test/"}),
        ("prefix.*comma", {"prefix": "a,b"}),
        (r"prefix.*`\.\.`", {"prefix": "../other"}),
        ("name", {"name": "a/b"}),
        ("endpoint", {"endpoint": "ftp://store.test"}),
        ("account: is required", {"kind": "BUCKET_KIND_R2", "credentials": PAIR}),
        ("account: does not apply", {"account": "a"}),
        ("kind: is required", {"kind": 0}),
    ],
)
def test_a_malformed_bucket_is_refused_by_name(pattern, changes):
    with pytest.raises(InvalidArgument, match=pattern):
        stores.check("bucket", BucketSource(**{"kind": "BUCKET_KIND_S3", "name": "b", **changes}))


def test_rclone_knows_every_option_that_it_is_given():
    """For the stores that cannot be run here, this is as far as a test goes."""
    backends = json.loads(subprocess.check_output([require("rclone"), "--config=", "config", "providers"]))
    known = {backend["Name"]: {option["Name"] for option in backend["Options"]} for backend in backends}
    for kind, credentials in [
        ("S3", PAIR | {"session_token": "t"}),
        ("GCS", {}),
        ("GCS", {"access_token": "t"}),
        ("GCS", {"service_account": '{\n"type": "service_account"\n}'}),
        ("BOX", {"access_token": "t"}),
    ]:
        text = stores.rclone_config("bucket", BucketSource(kind=f"BUCKET_KIND_{kind}", name="1"), credentials)
        options = dict(line.split(" = ", 1) for line in text.splitlines()[1:])
        assert known[options.pop("type")] >= set(options)
        assert len(
            [value for value in options.values() if value in ("t", "id", "key") or "service" in value]
        ) == len(credentials)
