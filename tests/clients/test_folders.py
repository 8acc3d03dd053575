"""What a deploy sends of a local folder."""

import random
import shutil

from harness import REPOSITORY

IGNORE = "# private\r\n*.env\r\n/top\r\n**/cache/\r\nlog[0-9]\r\nsécret?\r\n"
KEPT = ["@odd name", "deep/top", "logs", "big.bin", "x" * 120]
LEFT_OUT = ["a.env", "deep/b.env", "top", "deep/cache/file", "log1", "sécrets", ".git/HEAD"]


def test_a_large_folder_arrives_without_what_is_ignored(project, server, yard, tmp_path):
    folder = tmp_path / "agent"
    shutil.copytree(REPOSITORY / "examples/agents/hello", folder)
    for name in KEPT + LEFT_OUT:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "big.bin").write_bytes(big := random.Random(0).randbytes(4_500_000))
    (folder / "link").symlink_to("logs")
    (folder / ".sandyardignore").write_bytes(IGNORE.encode("utf-16"))
    reports = project.drive("deploy", folder, address=server.address)
    assert "error" not in reports
    agent = yard.agents.get(reports["id"])
    try:
        box = yard.get(agent.info.sandbox_id)
        assert [name for name in KEPT + LEFT_OUT if box.exists(f"/opt/agent/{name}")] == KEPT
        assert box.read_file("/opt/agent/big.bin") == big
        assert box.stat("/opt/agent/link").link_target == "logs"
    finally:
        agent.delete()


def test_a_folder_that_cannot_be_packed_is_refused(project, server, tmp_path):
    (tmp_path / ".sandyardignore").write_text("!keep\n")
    for folder, field in ((tmp_path / "missing", "folder"), (tmp_path, ".sandyardignore")):
        reason, message = project.drive("deploy", folder, address=server.address)["error"]
        assert (reason, message.partition(":")[0]) == ("INVALID_ARGUMENT", field)
