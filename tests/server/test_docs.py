"""The docs' examples work, and their links lead somewhere."""

import base64
import os
import re
import subprocess
import tomllib

from harness import REPOSITORY, Server, require
from harness.docs import code_blocks


def test_the_grpcurl_page_works_with_the_real_grpcurl(server):
    path = os.pathsep.join([os.path.dirname(require("grpcurl")), os.environ["PATH"]])
    script = "\n".join(code_blocks("docs/grpcurl.md", "sh"))
    done = subprocess.run(
        ["sh", "-ec", script], env={**server.env, "PATH": path}, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    for service in ("Sandbox", "File", "Snapshot", "Secret", "Agent"):
        assert f"sandyard.v1.{service}Service\n" in done.stdout
    for output in (b"hello\n", b"llo\n", b"42\n", b"bye\n"):
        assert f'"{base64.b64encode(output).decode()}"' in done.stdout
    assert "note.txt" in done.stdout and "SANDBOX_STATE_DELETED" in done.stdout


def test_the_sample_config_starts_a_server():
    (sample,) = code_blocks("docs/configuration.md", "toml")
    with Server({**tomllib.loads(sample), "listen": "127.0.0.1:0"}) as server:
        assert server.client().create().info.spec.ttl.seconds == 1800


def test_links_between_pages_lead_somewhere():
    pages = [REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md")]
    links = [
        (page, link) for page in pages for link in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text())
    ]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
