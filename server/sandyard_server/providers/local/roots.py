"""The layers that the provider makes itself: the frame around every root, and the root with no image."""

import hashlib
import os
import shutil
import stat
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sandyard_server.providers.local.launcher.plan import Tree

#: Lies on top of every image, so that these are real folders and no sandbox has to make them.
FRAME = "roots/frame-1"
_PYTHON_LINKS = "/opt/sandyard/bin"
_SYSTEM_FOLDERS = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32")
#: What programs in /usr need of /etc. Only what every user of the host may read is copied.
_PUBLIC_ETC = (
    *("alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "os-release", "protocols", "services"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "pki/tls/certs", "pki/tls/cert.pem"),
    *("pki/tls/openssl.cnf", "pki/ca-trust/extracted", "ca-certificates/extracted", "crypto-policies"),
    *("mime.types", "fonts", "java-*-openjdk"),
)
_GENERATED_ETC = {
    "passwd": "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/nonexistent:/bin/sh\n",
    "group": "root:x:0:\nnogroup:x:65534:\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
}


@dataclass(frozen=True)
class HostRoot:
    """The root with no image."""

    layer: str
    trees: list[Tree]
    path_variable: str
    #: Private folders that lie inside a tree.
    hidden: list[str]


def make_frame(state: Path, owner: tuple[int, int]) -> None:
    def fill(root: Path) -> None:
        _make_folders(root, "proc", "sys", "dev", "etc", "workspace", "tmp", "run/sandyard")
        (root / "tmp").chmod(0o1777)
        (root / "etc/hosts").symlink_to("../run/sandyard/hosts")
        _write(root / "etc/hostname", "sandbox\n")

    _make_layer(state / FRAME, owner, fill)


def make_host_root(state: Path, owner: tuple[int, int], private: Path) -> HostRoot:
    """A change on the host gives a new layer, because one that is mounted must never change."""
    python = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    system = [Path("/", name) for name in _SYSTEM_FOLDERS if Path("/", name).exists()]
    shown = [folder for folder in system if not folder.is_symlink()]
    for part in _python_parts(python, private):
        if not any(part.is_relative_to(folder) for folder in shown):
            shown.append(part)
    copied = sorted(path for pattern in _PUBLIC_ETC for path in Path("/etc").glob(pattern))
    inputs = (python, shown, _GENERATED_ETC, [(path, path.lstat().st_mtime_ns) for path in copied])
    layer = f"roots/host-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]}"

    def fill(root: Path) -> None:
        _make_folders(root, "etc", "root", "home", "mnt", "run", "srv", "var/tmp", _PYTHON_LINKS[1:])
        _make_folders(root, *(str(folder if folder.is_dir() else folder.parent)[1:] for folder in shown))
        (root / "var/tmp").chmod(0o1777)
        links = {str(folder): os.readlink(folder) for folder in system if folder.is_symlink()}
        links |= {"/var/run": "../run", "/etc/mtab": "../proc/self/mounts"}
        links |= {f"{_PYTHON_LINKS}/{name}": str(python) for name in ("python", "python3")}
        for link, target in links.items():
            (root / link[1:]).symlink_to(target)
        for name, text in _GENERATED_ETC.items():
            _write(root / "etc" / name, text)
        for path in copied:
            _make_folders(root, str(path.parent)[1:])
            _copy_public(path, root / str(path)[1:])

    _make_layer(state / layer, owner, fill)
    search = [_PYTHON_LINKS, "/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"]
    if str(python.parent) not in search:
        search.insert(1, str(python.parent))
    return HostRoot(
        layer,
        [
            Tree(source=str(each), target=str(each), read_only=True, requested=False, managed=False)
            for each in shown
        ],
        ":".join(search),
        [str(private)] if any(private.is_relative_to(folder) for folder in shown) else [],
    )


def _python_parts(python: Path, private: Path) -> list[Path]:
    """The whole prefix, unless it is one like `~/.local` that holds more than Python."""
    prefix = Path(sys.base_prefix).resolve()
    home = Path(os.path.expanduser("~")).resolve()
    if prefix == Path("/usr") or not any(each.is_relative_to(prefix) for each in (home / ".local", private)):
        return [prefix, python]
    libraries = [path for path in (prefix / "lib").glob("libpython3*") if not path.is_symlink()]
    return [python, Path(sysconfig.get_path("stdlib")).resolve(), *libraries]


def _make_layer(layer: Path, owner: tuple[int, int], fill: Callable[[Path], None]) -> None:
    if layer.exists():
        return
    draft = layer.with_suffix(".new")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    draft.chmod(0o755)
    fill(draft)
    if owner != (os.geteuid(), os.getegid()):
        os.chown(draft, *owner)
        for folder, folders, files in os.walk(draft):
            for name in folders + files:
                os.lchown(f"{folder}/{name}", *owner)
    draft.rename(layer)


def _make_folders(root: Path, *paths: str) -> None:
    for path in paths:
        folder = root
        for name in Path(path).parts:
            folder /= name
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)


def _write(file: Path, text: str) -> None:
    file.write_text(text)
    file.chmod(0o644)


def _copy_public(source: Path, target: Path) -> None:
    mode = source.lstat().st_mode
    if stat.S_ISLNK(mode):
        target.symlink_to(os.readlink(source))
    elif stat.S_ISREG(mode) and mode & stat.S_IROTH:
        shutil.copyfile(source, target)
        target.chmod(0o644)
    elif stat.S_ISDIR(mode) and mode & stat.S_IROTH and mode & stat.S_IXOTH:
        _make_folders(target.parent, target.name)
        for name in os.listdir(source):
            _copy_public(source / name, target / name)
