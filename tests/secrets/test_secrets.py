"""SecretService, and secrets in running sandboxes."""

import json
import os
from base64 import b64encode
from pathlib import Path

import pytest

import sandyard
from sandyard.v1.sandbox_service_pb2 import ExecRequest
from sandyard.v1.secret_service_pb2 import ListSecretsRequest
from sandyard.v1.secret_service_pb2_grpc import SecretServiceStub
from sandyard_conformance.internet import Authority
from sandyard_conformance.online import curl, logged, output, read_until


@pytest.fixture
def secrets(online_yard):
    for secret in online_yard.secrets.list():
        online_yard.secrets.delete(secret.name)
    return online_yard.secrets


def test_put_list_and_delete(secrets, online_yard):
    first = secrets.put("B", "one", hosts=["HTTPS://Api.Test.:443/", "*.api.test:8443", "api.test"])
    assert (first.version, first.hosts) == (1, ["*.api.test:8443", "api.test"])
    assert secrets.put("B", "one") == first
    rotated = secrets.put("B", "two")
    assert (rotated.version, rotated.hosts, rotated.create_time) == (2, first.hosts, first.create_time)
    secrets.put("A", b"\0\xff")

    list_secrets = online_yard.rpc.stub(SecretServiceStub).ListSecrets
    pages = online_yard.rpc.pages(list_secrets, ListSecretsRequest(page_size=1))
    assert [[secret.name for secret in page.secrets] for page in pages] == [["A"], ["B"]]

    with pytest.raises(sandyard.FailedPrecondition, match="delete it before binding"):
        secrets.put("A", "x", hosts=["api.test"])
    secrets.delete("A")
    secrets.delete("A", missing_ok=True)
    with pytest.raises(sandyard.NotFound):
        secrets.delete("A")


@pytest.mark.parametrize(
    ("name", "value", "hosts", "field"),
    [
        ("", "v4lue", [], "name"),
        ("KEY=v4lue", "v4lue", [], "name"),
        ("KEY", "", [], "value"),
        ("KEY", "v4lue" * 13108, [], "value"),
        ("KEY", "v4lue", ["*"], "hosts[0]"),
        ("KEY", "v4lue", ["http://api.test"], "hosts[0]"),
        ("KEY", "v4lue", ["api.test", "api.test/v4lue"], "hosts[1]"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_put_names_the_field_and_not_the_value(secrets, name, value, hosts, field):
    with pytest.raises(sandyard.InvalidArgument) as caught:
        secrets.put(name, value, hosts=hosts)
    assert caught.value.details["field"] == field
    assert "v4lue" not in caught.value.message


@pytest.mark.parametrize(
    ("uses", "error", "message"),
    [
        (["MISSING"], sandyard.NotFound, "MISSING"),
        (["BINARY"], sandyard.FailedPrecondition, "use a file"),
        (["LINES"], sandyard.FailedPrecondition, "no request header"),
        ([{"name": "TEXT", "bound": True}], sandyard.FailedPrecondition, "not bound"),
        ([{"name": "TEXT", "env": "A=B"}], sandyard.InvalidArgument, "env"),
        ([{"name": "TEXT", "file": "../key"}], sandyard.InvalidArgument, "file"),
        (["TEXT", {"name": "BINARY", "env": "TEXT"}], sandyard.InvalidArgument, "taken by secret TEXT"),
        ([{"name": "TEXT", "file": "/proc/key"}], sandyard.SandyardError, "cannot write secret TEXT"),
    ],
)
def test_a_use_that_cannot_work_fails_the_create(secrets, online, uses, error, message):
    secrets.put("TEXT", "text")
    secrets.put("BINARY", b"\xff\0")
    secrets.put("LINES", "one\r\nInjected: two", hosts=["api.test"])
    with pytest.raises(error, match=message):
        online(secrets=uses)


def test_another_tenant_has_secrets_of_its_own(secrets, online_server):
    secrets.put("SHARED_NAME", "ours")
    other = online_server.client(online_server.token("other"))
    assert other.secrets.list() == []
    with pytest.raises(sandyard.NotFound):
        other.create(secrets=["SHARED_NAME"])
    with pytest.raises(sandyard.NotFound):
        other.secrets.delete("SHARED_NAME")


def test_a_value_is_masked_across_writes_attaches_listings_and_the_log(secrets, online):
    secrets.put("KEY", "s3cret-value")
    box = online(secrets=["KEY"], main='echo "main $KEY"; exec sleep 300')
    process = box.spawn("printf 'go s3cr'; read line; printf 'et-value s3'", keep_stdin_open=True)
    assert read_until(iter(process), b"go ") == b"go "
    process.write(b"\n")
    assert output(process.wait(60)) == "************ s3"
    assert output(box.attach(process.id, stdout_offset=8).wait(60)) == "******* s3"

    assert "s3cret-value" not in box.exec(["s3cret-value"]).message
    assert "s3cret-value" not in str(box.processes())
    box.stop()
    assert b"".join(entry.output.data for entry in box.logs()) == b"main ************\n"


def test_a_resumed_exec_is_masked_and_never_runs_anew(secrets, online, online_yard):
    secrets.put("KEY", "s3cret-value")
    box, rpc = online(secrets=["KEY"]), online_yard.rpc

    def run(offset):
        request = ExecRequest(
            sandbox=box.id, process_id="p", command={"shell": "echo $KEY"}, stdout_offset=offset
        )
        return b"".join(reply.event.output.data for reply in rpc.stream(rpc.sandboxes.Exec, request))

    with pytest.raises(sandyard.NotFound):
        run(3)
    assert (run(0), run(3)) == (b"************\n", b"*********\n")


def test_a_value_of_several_lines_is_masked_on_a_terminal(secrets, online):
    secrets.put("PEM", "first\nsecond\n")
    result = online(secrets=["PEM"]).exec('printf %s "$PEM"', terminal=True)
    assert result.stdout == b"*" * 13 + b"\r\n"


def test_rotation_and_deletion_reach_a_running_sandbox(secrets, online):
    secrets.put("KEY", "old-value")
    box = online(secrets=[{"name": "KEY", "env": "TOKEN", "file": "/workspace/conf/key"}])
    secrets.put("KEY", "newer-value")
    assert output(box.exec('echo "$TOKEN" | cat - conf/key | tr a-z A-Z')) == "NEWER-VALUE\nNEWER-VALUE"
    assert output(box.exec("echo old-value newer-value")) == "********* ***********\n"

    secrets.delete("KEY")
    assert output(box.exec('echo "<$TOKEN>"; ls conf')) == "<>\n"
    assert logged(box, "secret_unavailable", "KEY")
    box.stop()
    with pytest.raises(sandyard.NotFound, match="KEY"):
        box.start()


@pytest.mark.parametrize("scope", ["workspace", "filesystem"])
def test_secret_files_stay_out_of_snapshots(secrets, online, online_yard, scope):
    secrets.put("KEY", "s3cret-value")
    box = online(secrets=[{"name": "KEY", "file": path} for path in ("key", "/workspace/key")])
    output(box.exec("touch kept"))
    with online_yard.create(snapshot=box.snapshot(scope=scope).id, secrets=[]) as copy:
        assert output(copy.exec("ls; test ! -e /run/sandyard/secrets/key")) == "kept\n"


def test_a_value_is_not_written_through_a_link(secrets, online):
    secrets.put("KEY", "first-value")
    box = online(secrets=[{"name": "KEY", "file": "/workspace/key"}])
    output(box.exec("echo plain > saved; ln -sf saved key"))
    secrets.put("KEY", "second-value")
    assert (box.read_file("key"), box.read_file("saved")) == (b"second-value", b"plain\n")


@pytest.mark.needs("host_mounts")
def test_a_deleted_sandbox_leaves_no_value_in_its_named_workspace(secrets, online):
    secrets.put("KEY", "s3cret-value")
    box = online(workspace="outliving", secrets=[{"name": "KEY", "file": "/workspace/key"}])
    output(box.exec("test -s key && touch kept"))
    box.delete()
    assert output(online(workspace="outliving").exec("ls")) == "kept\n"


def test_many_rotations_of_one_secret_do_not_unmask_another(secrets, online):
    for name in ("STEADY", "BUSY"):
        secrets.put(name, f"{name}-value")
    box = online(secrets=["STEADY", "BUSY"])
    for number in range(256):
        secrets.put("BUSY", f"value-{number:03}")
    assert (
        output(box.exec("echo $STEADY $BUSY value-001 value-000"))
        == "************ ********* ********* value-000\n"
    )


@pytest.mark.targets("local", "docker")
def test_no_value_is_stored_in_clear_and_old_ones_stay_masked_after_a_restart(new_server, target):
    values = [f"value-{os.urandom(8).hex()}" for _ in range(2)]
    server = new_server()
    yard = server.client()
    yard.secrets.put("KEY", values[0])
    box = yard.create(secrets=[{"name": "KEY", "env": "KEY", "file": "key"}])
    holder = box.spawn('read line; echo "$KEY"', keep_stdin_open=True)
    yard.secrets.put("KEY", values[1])
    server.restart()

    places = [path for path in server.state_dir.iterdir() if path.is_file()]
    seen = b"".join(path.read_bytes() for path in places) + server.log.encode()
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            seen += path.read_bytes()
        except OSError:
            continue
    if target.provider == "docker":
        seen += target.daemon.api.get(f"/containers/{box.info.provider_ref}/json").raise_for_status().content
    assert box.id.encode() in seen
    assert not [value for value in values if value.encode() in seen]

    holder.write(b"\n")
    assert output(holder.wait(60)) == "*" * 22 + "\n"
    assert output(box.exec('echo "$KEY" | tr a-z A-Z')).strip() == values[1].upper()


def test_a_lost_key_is_reported_and_a_put_repairs_it(new_server, tmp_path):
    (key := tmp_path / "key").write_text("a" * 64)
    server = new_server({"secrets": {"key_file": key}})
    yard = server.client()
    yard.secrets.put("KEY", "value")
    assert not (server.state_dir / "secrets.key").exists()
    key.write_text("b" * 64)
    server.restart()
    with pytest.raises(sandyard.DataLoss, match="another key"):
        yard.create(secrets=["KEY"])
    yard.secrets.put("KEY", "value")
    assert output(yard.create(secrets=["KEY"]).exec("echo $KEY")) == "*****\n"


def test_a_bound_value_goes_into_headers_only_and_comes_back_masked(secrets, online, site):
    api = site("git.test")
    secrets.put("TOKEN", "t0ken-value\n", hosts=[api.authority])
    box = online(allow=[api.url], secrets=["TOKEN"])
    answer = output(
        curl(box, '-i --compressed -u "me:$TOKEN" -H "X-Key: $TOKEN"', f'"{api.url}/echo?k=$TOKEN"')
    )
    path, headers = api.requests[0]
    login = b64encode(b"me:t0ken-value").decode()
    assert (headers["Authorization"], headers["X-Key"]) == (f"Basic {login}", "t0ken-value")
    assert headers["Accept-Encoding"] == "identity"
    assert "t0ken" not in path + answer
    assert login[:-1] not in answer
    assert json.loads(answer.rpartition("\r\n\r\n")[2])["headers"]["x-key"] == "***********"


def test_a_bound_value_needs_verified_tls_to_its_own_host_and_port(secrets, online, site, internet, tmp_path):
    impostor = site("impostor.test", tls=Authority(tmp_path, "Other CA").context("impostor.test"))
    misnamed = site("misnamed.test", tls=internet.authority.context("elsewhere.test"))
    plain, api, other_port = site("plain.test", tls=False), site("api.test"), site("api.test")
    bound = [impostor, misnamed, plain, api]
    secrets.put("KEY", "k3y-value", hosts=[page.authority for page in bound])
    box = online(network="open", secrets=["KEY"])

    def call(page, *more):
        return curl(box, '-H "X-Key: $KEY"', *more, page.url)

    assert b"is not trusted" in call(impostor).stdout
    assert b"is not trusted" in call(misnamed).stdout
    assert b"asked for the host other.test" in call(api, "-H 'Host: other.test'").stdout
    assert impostor.requests == misnamed.requests == api.requests == []
    for page in (plain, other_port):
        output(call(page))
        assert page.requests[0][1]["X-Key"].startswith("sandyard-secret-")


def test_only_bound_hosts_are_intercepted_and_binding_allows_nothing(secrets, online, site):
    api, other = site("api.test"), site("other.test")
    secrets.put("KEY", "k3y-value", hosts=[api.authority])
    box = online(secrets=["KEY"])
    assert curl(box, api.url).exit_code != 0
    box.update(allow=[api.url, other.url])
    assert b"issuer: CN=Sandyard egress CA" in curl(box, "-v", api.url).stderr
    assert b"issuer: CN=Test CA" in curl(box, "-v", other.url).stderr


def test_a_placeholder_is_worthless_without_the_secret(secrets, online, site):
    api = site("api.test")
    secrets.put("KEY", "k3y-value", hosts=[api.authority])
    owner, stranger = online(allow=[api.url], secrets=["KEY"]), online(allow=[api.url])
    placeholder = output(owner.exec("printf %s $KEY"))
    output(curl(stranger, f"-H 'X-Key: {placeholder}'", api.url))
    secrets.delete("KEY")
    secrets.put("KEY", "now-plain")
    output(curl(owner, f"-H 'X-Key: {placeholder}'", api.url))
    assert [headers["X-Key"] for _, headers in api.requests] == [placeholder] * 2
    assert output(owner.exec('printf %s "$KEY"')) == ""
