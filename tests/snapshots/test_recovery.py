"""Killed servers, and sandboxes whose files have gone."""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import wait_until
from sandyard import FailedPrecondition, SandyardError
from sandyard_conformance.probes import log_events, shell

FORGETFUL = """
from sandyard_server.providers.local import LocalProvider

class Forgetful(LocalProvider):
    keeps_files = False

    async def stop(self, sandbox):
        await self.delete(sandbox.id)
"""


@pytest.mark.parametrize("scope", ["workspace", "filesystem"])
def test_a_sandbox_whose_files_are_gone_starts_from_its_latest_snapshot(server, box, scope):
    def lose_files():
        box.stop()
        shutil.rmtree(server.state_dir / "providers/local/sandboxes" / box.id / "workspace")

    for text in ("first", "second"):
        shell(box, f"echo {text} >file")
        saved = box.snapshot(scope=scope)
    lose_files()
    box.start()
    assert shell(box, "cat file") == "second\n"
    assert box.info.restored_from == saved.id
    assert "restored" in log_events(box)

    yard = server.client()
    for each in yard.snapshots.list(sandbox=box.id):
        yard.snapshots.delete(each.id)
    lose_files()
    with pytest.raises(FailedPrecondition, match="no snapshot"):
        box.start()


def test_a_provider_that_keeps_no_files_keeps_the_workspace_over_a_stop(new_server, tmp_path):
    (tmp_path / "forgetful.py").write_text(FORGETFUL)
    (metadata := tmp_path / "forgetful-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: forgetful\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[sandyard.providers]\nforgetful = forgetful:Forgetful\n")
    yard = new_server({"enable": ["forgetful"]}, env={"PYTHONPATH": str(tmp_path)}).client()
    box = yard.create(provider="forgetful")
    for number in range(2):
        shell(box, f"echo {number} >>file")
        box.stop()
        box.start()
    assert shell(box, "cat file") == "0\n1\n"
    assert [each.automatic for each in yard.snapshots.list()] == [True]
    box.delete()
    assert yard.snapshots.list() == []


def test_a_killed_server_leaves_whole_snapshots_and_forks_or_none(new_server):
    server = new_server()
    yard = server.client()
    box = yard.create()
    shell(box, "seq 3000 | xargs touch; head -c 30000000 /dev/zero >big")
    small = yard.create()

    def hasty(sandbox):
        return server.client(reconnect_timeout=0).get(sandbox.id)

    def files():
        return [*server.state_dir.glob("snapshots/*"), *server.state_dir.glob("providers/local/seeds/*")]

    with ThreadPoolExecutor(3) as pool:
        for work, begun in (
            (lambda: hasty(box).snapshot(scope="workspace"), files),
            (lambda: hasty(box).snapshot(scope="filesystem"), files),
            (lambda: hasty(small).fork(100), lambda: yard.count() > 4),
        ):
            call = pool.submit(work)
            wait_until(begun)
            server.kill()
            with contextlib.suppress(SandyardError):
                call.result()
            server.start()
            assert shell(box, "echo thawed") == "thawed\n"
            for saved in yard.snapshots.list():
                with yard.create(snapshot=saved.id) as restored:
                    assert shell(restored, "ls | wc -l; wc -c <big").split() == ["3001", "30000000"]
                yard.snapshots.delete(saved.id)
            wait_until(lambda: not files(), what="half-made files to go")
    wait_until(lambda: yard.count() in (2, 102), what="the fork to be undone")
