"""A cluster of two nodes that enforces NetworkPolicy, with the server outside it."""

import json
import tarfile

from harness import Target, cluster, images
from sandyard_conformance.plugin import QUICK
from sandyard_conformance.registry import MockRegistry


class Kubernetes(Target):
    name = provider = "kubernetes"

    def set_up(self, stack):
        self.cluster = cluster.shared()
        self.cluster.load(image := images.debian())
        self.namespace = self.cluster.new_namespace("enforced")
        # The server reads entry points from a registry, so one stands in for that of the test images.
        self.registry = stack.enter_context(MockRegistry())
        self.config = self.cluster.server_config(
            self.namespace,
            default_image=image.tag,
            registries={
                "sandyard.test": {"mirror": self.registry.address},
                self.registry.address: {"plain_http": True},
            },
        )

    def new_server(self, config=None, **options):
        if config is QUICK:
            # The shared server's next pods start while a test runs.
            config = config | {
                "profiles": {"plain": {"provider": self.provider}},
                "pools": {"plain": {"size": 3}},
            }
        return super().new_server(config, **options)

    def add_image(self, server, archive, reference):
        self.cluster.load_archive(archive)
        with tarfile.open(archive) as content:
            (saved,) = json.load(content.extractfile("manifest.json"))
            config = content.extractfile(saved["Config"]).read()
        layers = tuple(images.CACHE / name.rpartition("/")[2] for name in saved["Layers"])
        self.registry.add(images.Image(reference, layers, config), reference.partition("/")[2])

    def reach_registry(self, port):
        self.cluster.forward(port)
        return {}

    def destroy(self, server, sandbox):
        self.cluster.remove_pod(*sandbox.provider_ref.split("/"))

    def leftovers(self, server, sandbox_id):
        pods = self.cluster.pods(self.namespace, f"sandyard.sandbox={sandbox_id}")
        return [pod["metadata"]["name"] for pod in pods] + super().leftovers(server, sandbox_id)


TARGETS = [Kubernetes]
