import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from guest.rig import NAMESPACES, Guest
from harness import CACHE, REPOSITORY, require
from sandyard_server.providers.guest import guest_binary

SOURCES = REPOSITORY / "server" / "guest"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O0", "-g1"]


def sanitized_guest():
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))))
    binary = CACHE / "guest" / digest.hexdigest()[:16] / "sandyard-guest"
    if not binary.exists():
        require("cc")
        probe = ["cc", *SANITIZERS, "-x", "c", "-", "-o", os.devnull]
        if subprocess.run(probe, input=b"int main(void) {}", capture_output=True).returncode:
            pytest.skip("cc has no ASan and UBSan")
        binary.parent.mkdir(parents=True, exist_ok=True)
        partial = binary.with_suffix(f".{os.getpid()}")
        subprocess.run(["cc", "-std=gnu11", *SANITIZERS, *SOURCES.glob("*.c"), "-o", partial], check=True)
        partial.replace(binary)
    return binary


@pytest.fixture(scope="session", params=["release", "sanitized"])
def binary(request):
    require("unshare")
    if subprocess.run([*NAMESPACES, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make namespaces")
    return guest_binary() if request.param == "release" else sanitized_guest()


@pytest.fixture
def work():
    """A folder that, unlike `tmp_path`, every user can reach."""
    folder = Path(tempfile.mkdtemp(prefix="sandyard-guest-test-")).resolve()
    folder.chmod(0o755)
    yield folder
    subprocess.run(["chmod", "-R", "u+rwX", folder], check=True)
    shutil.rmtree(folder)


@pytest.fixture
async def launch(binary, tmp_path, work):
    guests = []

    def launch(*options, program=binary, **how):
        guests.append(Guest(program, tmp_path / f"guest{len(guests)}", options, **how))
        return guests[-1]

    yield launch
    for guest in guests:
        await guest.close()
    # The sanitizers report here, from children too.
    assert [guest.log.read_text() for guest in guests] == [""] * len(guests)


@pytest.fixture
async def guest(launch, tmp_path):
    guest = launch("--spool", tmp_path / "spool")
    await guest.connection.ping()
    return guest
