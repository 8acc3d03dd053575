"""Pulling: what a registry can send, and what can go wrong on the way."""

import base64
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlsplit

import grpc
import pytest

import sandyard
from harness import Server, images, wait_until
from harness.registry import Registry
from sandyard.v1.image_service_pb2 import PullImageRequest
from sandyard.v1.image_service_pb2_grpc import ImageServiceStub
from sandyard_conformance.internet import Authority
from sandyard_conformance.registry import MockRegistry

PASSWORD = "s3cret-pass"
BASIC = base64.b64encode(f"ann:{PASSWORD}".encode()).decode()


def tiny(text="x", **options):
    return images.make("tiny:1", [images.layer(images.file("a", text))], **options)


def noise():
    return images.make("noise:1", [images.layer(images.file("a", random.Random(1).randbytes(300_000)))])


def test_a_real_registry_serves_gzip_zstd_and_indexes_and_layers_are_shared(world, admin, layers_on_disk):
    with Registry(world.folder / "registry", port=world.real_port) as registry:
        for compression in ("gzip", "zstd", ""):
            image = images.derive(images.static(), "x:1", images.file("how", compression))
            box = admin.create(image=registry.push(image, f"team/tool:v{compression}", compression))
            assert box.read_file("/how") == compression.encode()
        assert len(layers_on_disk()) == 4

        foreign = tiny(architecture="s390x")
        both = registry.push_index([foreign, images.static()], "team/both:1")
        assert admin.images.pull(both).id == images.static().id
        for reference in (registry.push_index([foreign], "team/one:1"), registry.push(foreign, "team/one:2")):
            with pytest.raises(sandyard.ImageError, match="built for linux/s390x"):
                admin.images.pull(reference)
        with pytest.raises(sandyard.ImageError, match=r"team/both:2.*no such image or tag"):
            admin.images.pull(f"{registry.address}/team/both:2")
    with pytest.raises(sandyard.Unavailable, match="cannot be reached"):
        admin.images.pull(both)
    assert admin.create(image=both).exec(["/hello"]).stdout == b"hello\n"


def test_the_pull_policy_decides_whether_the_registry_is_asked(admin, mock):
    mock.add(old := tiny("old"), "moving:1")
    with pytest.raises(sandyard.ImageError, match="NEVER"):
        admin.create(image="moving:1", pull_policy="never")
    pinned = admin.images.pull("moving:1").names[1]
    mock.add(new := tiny("new"), "moving:1")
    mock.requests.clear()
    assert admin.create(image="moving:1").read_file("/a") == b"old" and not mock.requests
    assert admin.create(image="moving:1", pull_policy="always").read_file("/a") == b"new"
    assert admin.images.pull(pinned).id == old.id
    assert admin.images.pull("mirrored.test/moving:1").id == new.id


def test_pulls_of_one_image_are_merged_and_each_sees_progress(world, admin, mock):
    reference, released = mock.add(image := noise(), "shared:1"), threading.Event()
    top, seen = mock.digest(image.layers[0]), [[] for _ in range(4)]
    mock.intercept = lambda request: top in request.path and released.wait(60) and None
    with ThreadPoolExecutor(4) as pool:
        pulls = [
            pool.submit(admin.images.pull, reference, progress=lambda *at, s=s: s.append(at)) for s in seen
        ]
        wait_until(lambda: all(seen))
        released.set()
        assert {pull.result().id for pull in pulls} == {image.id}
    size = len(mock.packed(image.layers[0]))
    assert all(steps[0] == (0, size) and steps[-1] == (size, size) for steps in seen)
    assert len(mock.requests) == 3


def test_a_pull_that_nobody_follows_ends_and_leaves_nothing(world, admin, mock, layers_on_disk):
    reference, released = mock.add(image := noise(), "left:1"), threading.Event()
    top = mock.digest(image.layers[0])
    mock.intercept = lambda request: top in request.path and released.wait(60) and None
    with grpc.insecure_channel(world.server.address) as channel:
        call = ImageServiceStub(channel).PullImage(PullImageRequest(reference=reference))
        wait_until(layers_on_disk)
        call.cancel()
    wait_until(lambda: not layers_on_disk())
    released.set()
    assert admin.images.list() == []


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_download_that_keeps_breaking_is_resumed(admin, mock, honours_ranges):
    reference = mock.add(image := noise(), "flaky:1")
    top, allowance = mock.digest(image.layers[0]), iter(range(50_000, 10**6, 50_000))

    def break_off(request):
        if top in request.path:
            status, headers, body = (
                mock.answer(request) if honours_ranges else (200, {}, mock.content[request.path][1])
            )
            return (
                status,
                headers | {"content-length": len(body)},
                body[: 50_000 if honours_ranges else next(allowance)],
            )
        return None

    mock.intercept = break_off
    assert admin.images.pull(reference).id == image.id


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda body: body[:999] + bytes([body[999] ^ 1]) + body[1000:], "corrupt"),
        (lambda body: body[:4] + b"\x01" + body[5:], "does not match its digest"),
        (lambda body: body[:1000], "cut short"),
        (lambda body: body + b"more", "longer than"),
    ],
)
def test_a_damaged_layer_is_named_and_nothing_is_kept(admin, mock, layers_on_disk, damage, words):
    image = images.make("x:1", [*tiny().layers, *noise().layers])
    reference, top = mock.add(image, "damaged:1"), mock.digest(image.layers[1])
    mock.intercept = lambda request: top in request.path and (200, {}, damage(mock.content[request.path][1]))
    with pytest.raises(sandyard.ImageError, match=f"damaged:1: layer {top[:19]}.*{words}"):
        admin.images.pull(reference)
    assert (admin.images.list(), layers_on_disk()) == ([], [])


def test_a_layer_cannot_pose_as_another(admin, mock):
    honest, forged = tiny("honest"), tiny("forged")
    with pytest.raises(sandyard.ImageError, match="does not match"):
        admin.images.pull(mock.add(images.Image("x:1", forged.layers, honest.config), "forged:1"))
    assert admin.create(image=mock.add(honest, "honest:1")).read_file("/a") == b"honest"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"<html>", "manifest is malformed"),
        (b'{"schemaVersion": 1}', "obsolete"),
        (b'{"schemaVersion": 2, "config": {"digest": "../../x", "size": 1}}', "config.digest"),
        (b'{"schemaVersion": 2, "layers": null}', "not a container image"),
        (bytes(9 << 20), "more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_manifest_is_named(admin, mock, body, words):
    mock.intercept = lambda request: (200, {}, body)
    with pytest.raises(sandyard.ImageError, match=words):
        admin.images.pull("bad:1")


def test_a_manifest_must_match_the_digest_that_was_asked_for(admin, mock):
    mock.add(tiny(), "swapped:1")
    mock.intercept = lambda request: (200, {}, mock.content["/v2/swapped/manifests/1"][1])
    with pytest.raises(sandyard.ImageError, match="manifest is corrupt"):
        admin.images.pull(f"swapped@sha256:{'0' * 64}")


def test_basic_credentials_come_from_the_file_or_a_helper_and_appear_nowhere(world, admin, mock, log_in):
    reference = mock.add(tiny(), "private:1")

    def guard(request):
        if (sent := request.headers.get("authorization")) != f"Basic {BASIC}":
            return (
                401,
                {"www-authenticate": 'Basic realm="x"'},
                images.encode({"errors": [{"message": f"no {sent}"}]}),
            )
        return None

    mock.intercept = guard
    with pytest.raises(sandyard.ImageError, match="wants credentials"):
        admin.images.pull(reference)
    log_in(auths={mock.address: {"username": "bob", "password": PASSWORD}})
    with pytest.raises(sandyard.ImageError, match=r"password is wrong.*no Basic \*\*\*"):
        admin.images.pull(reference)
    log_in(auths={f"http://{mock.address}/v2/": {"auth": BASIC}})
    assert admin.images.pull(reference).id == tiny().id

    helper = world.folder / "docker-credential-test"
    helper.write_text(
        f"""#!/bin/sh\n[ "$(cat)" = {mock.address} ] && echo '{{"Username":"ann","Secret":"{PASSWORD}"}}'"""
    )
    helper.chmod(0o755)
    log_in(credHelpers={mock.address: "test"})
    assert admin.images.pull(reference).id == tiny().id
    log_in(auths={mock.address: {"auth": PASSWORD}})
    with pytest.raises(sandyard.FailedPrecondition, match=r"config\.json is malformed$"):
        admin.images.pull(reference)
    assert PASSWORD not in world.server.log and BASIC not in world.server.log


@pytest.mark.parametrize("entry", [{}, {"auth": BASIC}, {"identitytoken": "refresh"}])
def test_a_token_is_fetched_and_never_follows_a_redirect(world, admin, mock, log_in, entry):
    other, image = world.other, tiny()
    reference = mock.add(image, "team/private:1")
    other.add(image, "team/private:1")
    log_in(auths={mock.address: entry})

    def guard(request):
        if request.path.startswith("/token"):
            return 200, {}, b'{"access_token": "granted"}'
        if request.headers.get("authorization") != "Bearer granted":
            return (
                401,
                {"www-authenticate": f'Bearer realm="http://{mock.address}/token",service="a, b"'},
                b"",
            )
        return "/blobs/" in request.path and (307, {"location": f"http://{other.address}{request.path}"}, b"")

    mock.intercept = guard
    assert admin.images.pull(reference).id == image.id
    (asked,) = [request for request in mock.requests if request.path.startswith("/token")]
    query = parse_qs(asked.body.decode() or urlsplit(asked.path).query)
    assert (query["scope"], query["service"]) == (["repository:team/private:pull"], ["a, b"])
    assert asked.headers.get("authorization") == (f"Basic {BASIC}" if "auth" in entry else None)
    assert query.get("refresh_token", [None]) == [entry.get("identitytoken")]
    assert [request.headers.get("authorization") for request in other.requests] == [None, None]


def test_a_host_behind_a_redirect_cannot_ask_for_the_credentials(world, admin, mock, log_in):
    other = world.other
    log_in(auths={mock.address: {"auth": BASIC}})
    mock.intercept = lambda request: (302, {"location": f"http://{other.address}/elsewhere"}, b"")
    other.intercept = lambda request: (
        401,
        {"www-authenticate": f'Bearer realm="http://{other.address}/t"'},
        b"",
    )
    with pytest.raises(sandyard.ImageError):
        admin.images.pull("lured:1")
    assert [(request.path, request.headers.get("authorization")) for request in other.requests] == [
        ("/elsewhere", None)
    ]


def test_a_registry_on_loopback_is_never_dialled_unless_it_is_listed(admin):
    with MockRegistry() as unlisted:
        unlisted.add(tiny(), "inside:1")
        for host in ("127.0.0.1", "localhost"):
            with pytest.raises(sandyard.PermissionDenied, match=r"loopback address.*images\.registries"):
                admin.create(image=f"{host}:{unlisted.port}/inside:1")
        assert not unlisted.requests


def test_tls_needs_the_registrys_own_authority_and_name(tmp_path):
    authority = Authority(tmp_path)
    own, other = authority.context("localhost"), authority.context("other.test")
    trust = {"ca_file": authority.file}
    with MockRegistry(own) as good, MockRegistry(own) as unknown, MockRegistry(other) as misnamed:
        listed = {f"localhost:{good.port}": trust, f"localhost:{unknown.port}": {}}
        listed[f"localhost:{misnamed.port}"] = trust
        with Server({"providers": {"local": {"images": {"registries": listed}}}}) as server:
            pull, image = server.client().images.pull, tiny()
            good.add(image, "tiny:1")
            assert pull(f"localhost:{good.port}/tiny:1").id == image.id
            for registry in (unknown, misnamed):
                with pytest.raises(sandyard.Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
                    pull(f"localhost:{registry.port}/tiny:1")
                assert not registry.requests
