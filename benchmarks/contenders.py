"""Sandyard and its peers behind one small interface. Each is used as its own docs suggest."""

import asyncio
import io
import logging
import os
import shlex
import tarfile
import tempfile
import threading
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, TypeVar

import aiodocker
import uvloop

import docker
from sandyard import Client

T = TypeVar("T")
FILE = "/workspace/blob"
GREET = ["echo", "hi"]

_loop = uvloop.new_event_loop()
threading.Thread(target=_loop.run_forever, daemon=True).start()


def wait(work: Coroutine[Any, Any, T]) -> T:
    return asyncio.run_coroutine_threadsafe(work, _loop).result()


def tar_of(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


class Contender:
    name: str

    def start(self) -> Any:
        raise NotImplementedError

    def run(self, box: Any, argv: list[str]) -> int:
        """Returns how many bytes of output arrived."""
        raise NotImplementedError

    def first_output(self, box: Any) -> float:
        """Runs a small command, and returns the time of its output. The libraries give that at the end."""
        assert self.run(box, GREET) in (2, 3)
        return time.perf_counter()

    def upload(self, box: Any, data: bytes) -> None:
        raise NotImplementedError

    def download(self, box: Any) -> int:
        raise NotImplementedError

    def remove(self, box: Any) -> None:
        raise NotImplementedError


class Sandyard(Contender):
    def __init__(self, name: str, yard: Client, **options: Any) -> None:
        self.name, self._yard, self._options = name, yard, options

    def start(self) -> Any:
        return self._yard.create(**self._options)

    def run(self, box: Any, argv: list[str]) -> int:
        return sum(len(chunk.data) for chunk in box.spawn(argv))

    def first_output(self, box: Any) -> float:
        (moment,) = [time.perf_counter() for _ in box.spawn(GREET)]
        return moment

    def upload(self, box: Any, data: bytes) -> None:
        box.write_file(FILE, data)

    def download(self, box: Any) -> int:
        return len(box.read_file(FILE))

    def remove(self, box: Any) -> None:
        box.delete()


class PlainDocker(Contender):
    def __init__(self, name: str, url: str, image: str, network: str) -> None:
        async def connect() -> aiodocker.Docker:
            api = aiodocker.Docker(url)
            # Otherwise the daemon compresses downloads, which takes it several times as long.
            api.session.headers["Accept-Encoding"] = "identity"
            return api

        self.name, self.image, self._network = name, image, network
        self.api = wait(connect())

    def start(self, image: str = "") -> Any:
        config = {
            "Image": image or self.image,
            "Cmd": ["sleep", "infinity"],
            "WorkingDir": "/workspace",
            "HostConfig": {"NetworkMode": self._network},
        }
        return wait(self.api.containers.run(config))

    def run(self, box: Any, argv: list[str]) -> int:
        return sum(size for _, size in wait(self._execute(box, argv)))

    def first_output(self, box: Any) -> float:
        return wait(self._execute(box, GREET))[0][0]

    async def _execute(self, box: Any, argv: list[str]) -> list[tuple[float, int]]:
        """Returns each piece's time and size."""
        pieces, command = [], await box.exec(argv)
        async with command.start() as stream:
            while message := await stream.read_out():
                pieces.append((time.perf_counter(), len(message.data)))
        assert (await command.inspect())["ExitCode"] in (0, None)
        return pieces

    def upload(self, box: Any, data: bytes) -> None:
        wait(box.put_archive("/workspace", tar_of({"blob": data})))

    def download(self, box: Any) -> int:
        return len(wait(box.get_archive(FILE)).extractfile("blob").read())

    def remove(self, box: Any) -> None:
        wait(box.delete(force=True))


class SweRex(Contender):
    name = "swe-rex"

    def __init__(self, image: str) -> None:
        self._image = image

    def start(self) -> Any:
        os.environ["SWE_REX_LOG_STREAM_LEVEL"] = "CRITICAL"
        from swerex.deployment.docker import DockerDeployment

        quiet = logging.Logger("quiet", logging.CRITICAL)
        deployment = DockerDeployment(image=self._image, pull="never", logger=quiet)
        wait(deployment.start())
        return deployment

    def run(self, box: Any, argv: list[str]) -> int:
        from swerex.runtime.abstract import Command

        return len(wait(box.runtime.execute(Command(command=argv))).stdout)

    def upload(self, box: Any, data: bytes) -> None:
        from swerex.runtime.abstract import UploadRequest

        with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
            Path(file.name).write_bytes(data)
            wait(box.runtime.upload(UploadRequest(source_path=file.name, target_path=FILE)))

    def download(self, box: Any) -> int:
        from swerex.runtime.abstract import ReadFileRequest

        return len(wait(box.runtime.read_file(ReadFileRequest(path=FILE))).content)

    def remove(self, box: Any) -> None:
        wait(box.stop())


class OpenAiAgents(Contender):
    name = "openai-agents"

    def __init__(self, url: str, image: str) -> None:
        from agents.sandbox.sandboxes.docker import DockerSandboxClient, DockerSandboxClientOptions

        from agents import set_tracing_disabled

        set_tracing_disabled(True)
        self._api = docker.DockerClient(url)
        self._client = DockerSandboxClient(self._api)
        self._options = DockerSandboxClientOptions(image, network_mode="none")

    def start(self) -> Any:
        session = wait(self._client.create(options=self._options))
        wait(session.start())
        return session

    def run(self, box: Any, argv: list[str]) -> int:
        return len(wait(box.exec(*argv, shell=False)).stdout)

    def upload(self, box: Any, data: bytes) -> None:
        wait(box.write(Path(FILE), io.BytesIO(data)))

    def download(self, box: Any) -> int:
        return len(wait(box.read(Path(FILE))).read())

    def remove(self, box: Any) -> None:
        # Its own delete waits ten seconds for a graceful stop. Removal is not timed for it.
        self._api.containers.get(box.state.container_id).remove(force=True)


class LlmSandbox(Contender):
    name = "llm-sandbox"

    def __init__(self, url: str, image: str) -> None:
        self._api, self._image = docker.DockerClient(url), image

    def start(self) -> Any:
        from llm_sandbox.docker import SandboxDockerSession

        session = SandboxDockerSession(
            client=self._api,
            image=self._image,
            keep_template=True,
            workdir="/workspace",
            skip_environment_setup=True,
            runtime_configs={"network_mode": "none"},
        )
        session.open()
        return session

    def run(self, box: Any, argv: list[str]) -> int:
        return len(box.execute_command(shlex.join(argv)).stdout)

    def upload(self, box: Any, data: bytes) -> None:
        with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
            Path(file.name).write_bytes(data)
            box.copy_to_runtime(file.name, FILE)

    def download(self, box: Any) -> int:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            box.copy_from_runtime(FILE, f"{folder}/blob")
            return Path(folder, "blob").stat().st_size

    def remove(self, box: Any) -> None:
        box.container.remove(force=True)
