"""The client reads manifests as people write them."""

import io
import tarfile

import pytest

from sandyard import InvalidArgument, manifest
from sandyard.v1.workspace_pb2 import Manifest, Mount

SAMPLES = {
    "toml": '''
version = 1
users = ["agent"]
env = { PORT = 8080, PYTHON = 3.10, COUNTRY = "NO" }

[[entries]]
path = "run.sh"
mode = 0o750
text = """
echo é
echo two
"""

[[entries]]
path = "src"
git = "https://git.test/a.git"
ephemeral = true
''',
    "yaml": """
users: [agent]
env: {PORT: 8080, PYTHON: 3.10, COUNTRY: NO}
entries:
  run.sh:
    mode: 0750
    text: |
      echo é
      echo two
  src: {git: {url: "https://git.test/a.git"}, ephemeral: yes}
""",
    "json": """{
"users": [{"name": "agent"}],
"env": {"PORT": 8080, "PYTHON": 3.10, "COUNTRY": "NO"},
"entries": [
  {"path": "run.sh", "mode": "750", "text": "echo é\\necho two\\n"},
  {"path": "src", "git": "https://git.test/a.git", "ephemeral": true}
]}""",
}
EXPECTED = Manifest(
    users=[{"name": "agent"}],
    env={"PORT": "8080", "PYTHON": "3.10", "COUNTRY": "NO"},
    entries=[
        {"path": "run.sh", "mode": 0o750, "text": "echo é\necho two\n"},
        {"path": "src", "git": {"url": "https://git.test/a.git"}, "ephemeral": True},
    ],
)


@pytest.mark.parametrize("form", SAMPLES)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_every_form_reads_the_same(tmp_path, form, encoding, newline):
    (path := tmp_path / f"manifest.{form}").write_text(SAMPLES[form], encoding=encoding, newline=newline)
    assert manifest.prepare(path).message == EXPECTED


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("m.toml", "entrys = []", r"manifest.entrys.*did you mean `entries`"),
        ("m.yaml", "entries: [{path: a, locl: b}]", r"entries\[0\].locl.*did you mean `local`"),
        ("m.yaml", "entries: {a: {git: {url: u, branch: b}}}", r"git.branch.*the keys are url, ref"),
        ("m.yaml", "entries: {a: {text: x, symlink: y}}", "both `text` and `symlink`"),
        ("m.yaml", "entries: {a: {owner: x}}", "needs one of"),
        ("m.yaml", "env: {A: 1, A: 2}", "`A` comes twice"),
        ("m.yaml", "env:\n  A: [\n", "line 3"),
        ("m.yaml", "- a", "must be a table"),
        ("m.json", '{"env": {"A": "1", "A": "2"}}', "`A` comes twice"),
        ("m.toml", "entries.a = { text = '', mode = 644 }", "octal digits in quotes"),
        ("m.toml", "entries.a = { text = '', mode = 400 }", "octal digits in quotes"),
        ("m.toml", "users = [{ name = 'a', uid = -1 }]", r"users\[0\].uid"),
        ("m.toml", "version = 2", "version"),
        ("m.toml", "entries.a.local = 'absent'", "no file or folder"),
        ("m.toml", "entries.a.local = '..'", "outside"),
        ("m.toml", "\n", "is empty"),
        ("m.ini", "", r"\.toml"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, name, text, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(text)
    with pytest.raises(InvalidArgument, match=message):
        manifest.prepare(name)


def test_local_paths_start_at_the_manifest_and_obey_exclude(tmp_path):
    for name in ("app/main.py", "app/lib/main.pyc", "app/lib/build/kept", "app/build/out", "app/a/.git/HEAD"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "m.yaml").write_text("entries: {.: {local: app, exclude: ['*.pyc', /build, .git/]}}")
    (entry,) = manifest.prepare(tmp_path / "m.yaml").message.entries
    with tarfile.open(fileobj=io.BytesIO(entry.archive.tar)) as tar:
        assert [member.name for member in tar if member.isfile()] == ["main.py", "lib/build/kept"]


def test_short_forms_of_mounts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert manifest.parse_mount("data:/d:rw") == Mount(
        host_path=f"{tmp_path}/data", path="/d", read_only=False
    )
    assert manifest.parse_mount("workspace:w:cache") == Mount(workspace="w", path="cache")
    assert manifest.parse_mount("volume:v:/v:ro") == Mount(volume={"name": "v"}, path="/v", read_only=True)
    for text in ("/data", "/a:/b:readonly", ":/b"):
        with pytest.raises(InvalidArgument, match="HOST_PATH:TARGET"):
            manifest.parse_mount(text)
