"""The examples in docs/workspaces.md are valid."""

import re
import tomllib

from harness import REPOSITORY
from sandyard.v1.workspace_pb2 import Mount
from sandyard_server.workspace.mounts.options import volume
from sandyard_server.workspace.settings import WorkspaceSettings

MANIFEST, *CONFIGS = re.findall(
    r"```toml\n(.*?)```", (REPOSITORY / "docs/workspaces.md").read_text(), re.DOTALL
)


def test_the_config_examples_load_and_a_fixed_option_takes_the_callers_value():
    settings = WorkspaceSettings(**tomllib.loads("".join(CONFIGS))["workspace"])
    assert set(settings.mount_commands) == {"mountpoint", "blobfuse2", "s3files", "nfs"}
    mount = Mount(path="/v", volume={"name": "v", "options": {"export": "runs"}})
    options = volume("volume", mount, "research", "server", settings).options
    assert options == {"type": "nfs", "o": "addr=10.0.0.5,rw", "device": ":/exports/runs"}


def test_the_manifest_example_works_from_the_command_line(server, box, tmp_path):
    (tmp_path / "tools").mkdir()
    for name in ("netrc", "tools/lint.py", "tools/lint.pyc"):
        (tmp_path / name).write_text(name)
    without_git = re.sub(r"(?m)^repo = .*\n", "", MANIFEST)
    (tmp_path / "task.toml").write_text(
        without_git.replace(', owner = "agent"', "").replace('["agent"]', "[]")
    )
    assert server.cli("apply", box.id, tmp_path / "task.toml").returncode == 0
    listing = box.exec("echo $MODE $SESSION tools/*; stat -c %a out .netrc").stdout
    assert listing.split() == [b"test", b"abc", b"tools/lint.py", b"2770", b"600"]
