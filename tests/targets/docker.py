"""Docker on this host, Docker that shares no file with the server, and Docker with gVisor."""

from harness import Target, dockerd, images, require, require_root


class Docker(Target):
    name = provider = "docker"
    remote = False

    def set_up(self, stack):
        require("dockerd")
        require_root()
        self.daemon = dockerd.shared(remote=self.remote)
        image = images.debian()
        if not self.daemon.has_image(image.id):
            self.daemon.load(image.archive)
        options = {"host": self.daemon.url, "default_image": image.tag, **self.more_options()}
        others = {name: {"enabled": False} for name in ("local", "docker")}
        self.config = {"providers": others | {self.provider: options}}

    def more_options(self):
        return {}

    def add_image(self, server, archive, reference):
        self.daemon.load(archive)

    def reach_registry(self, port):
        self.daemon.forward(port)
        return {}

    def destroy(self, server, sandbox):
        self.daemon.api.delete(f"/containers/{sandbox.provider_ref}?force=1&v=1").raise_for_status()

    def leftovers(self, server, sandbox_id):
        containers = [each["Names"][0] for each in self.daemon.containers(f"sandyard.sandbox={sandbox_id}")]
        volumes = [each["Name"] for each in self.daemon.volumes() if sandbox_id in each["Name"]]
        return containers + volumes + super().leftovers(server, sandbox_id)


class DockerRemote(Docker):
    name = "docker-remote"
    remote = True


class DockerGvisor(Docker):
    name = "docker-gvisor"
    provider = "gvisor"

    def set_up(self, stack):
        require("runsc")
        super().set_up(stack)

    def more_options(self):
        return {"type": "docker", "runtime": "runsc", "isolation": "user_space_kernel"}


TARGETS = [Docker, DockerRemote, DockerGvisor]
