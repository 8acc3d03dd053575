"""One server for each target, whose operator offers host folders, mount commands and 127.0.0.1."""

import datetime
import ipaddress
import shutil
import tempfile
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

TMPFS = 'mount -t tmpfs -o "size=$1,mode=777" none "$2" && printf %s "$TOKEN" > "$2/token"'


@pytest.fixture(scope="session")
def host_root():
    """Not under pytest's own folder, which other users may not enter."""
    root = Path(tempfile.mkdtemp(prefix="yard-host-")).resolve()
    root.chmod(0o755)
    (root / "frozen").mkdir()
    yield root
    shutil.rmtree(root)


@pytest.fixture
def host_folder(host_root):
    folder = Path(tempfile.mkdtemp(dir=host_root))
    folder.chmod(0o755)
    return folder


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """The files of a self-signed certificate for 127.0.0.1, and of its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "workspace tests")])
    day = datetime.timedelta(days=1)
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
        )
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), True)
        .sign(key, hashes.SHA256())
    )
    folder, pem = tmp_path_factory.mktemp("tls"), serialization.Encoding.PEM
    (folder / "public.crt").write_bytes(signed.public_bytes(pem))
    (folder / "private.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return folder / "public.crt", folder / "private.key"


@pytest.fixture(scope="session")
def config(host_root, certificate):
    return {
        "network": {"open_ranges": ["127.0.0.1/32"], "extra_ca_files": [certificate[0]]},
        "workspace": {
            "host_roots": [
                {"path": host_root, "tenants": ["default"]},
                {"path": host_root / "frozen", "read_only": True},
            ],
            "max_tree_mib": 16,
            "max_tree_entries": 2000,
            "max_staged_mib": 24,
            "max_git_mib": 2,
            "rclone": shutil.which("rclone") or "/opt/sandyard-tools/bin/rclone",
            "volume_drivers": {
                "local": {
                    "tenants": ["default", "other"],
                    "options": {"type": "tmpfs", "device": "tmpfs", "o": "size=[0-9]+m"},
                }
            },
            "mount_commands": {
                "scratch": {
                    "mount": ["sh", "-c", TMPFS, "sh", "{size}", "{mountpoint}"],
                    "options": {"size": "[0-9]+m"},
                    "credentials": {"token": "TOKEN"},
                },
                "broken": {"mount": ["sh", "-c", "echo no route to the filer >&2; exit 32"]},
                "idle": {"mount": ["true"]},
            },
        },
    }


@pytest.fixture(scope="session")
def server(target, config, _once):
    def make(stack):
        shared = stack.enter_context(target.new_server(config))
        target.prepare(shared)
        return shared

    return _once((target, "workspace server"), make)


@pytest.fixture(scope="session")
def yard(server, _once):
    """pytest keeps one value for the suite's own `yard`, whichever `server` it was first made from."""
    return _once((server, "client"), lambda _: server.client())


@pytest.fixture
def stored_by():
    """Tells which of a server's own files hold some bytes. Sandboxes' files and mounts do not count."""

    def search(server, needle):
        cache = server.state_dir.glob("workspace/mounts/*/*/cache/**/*")
        own = [*server.root.iterdir(), *server.state_dir.iterdir(), *cache]
        own += [
            *server.state_dir.glob("workspace/tmp/**/*"),
            *server.state_dir.glob("workspace/mounts/*/*/*.*"),
        ]
        return [path for path in own if path.is_file() and needle in path.read_bytes()]

    return search
