import pytest

from harness import Server, cluster


@pytest.fixture(scope="session")
def kube():
    return cluster.shared()


@pytest.fixture(scope="session")
def serve(kube):
    """Makes a server with a provider per keyword: a namespace and options. Each is tried when used."""

    def make(*, inside=False, **providers):
        where = (
            {"kubeconfig": kube.write_kubeconfig("admin", inside=True), "reach": "direct"} if inside else {}
        )
        tables = {"local": {"enabled": False}}
        for name, (namespace, options) in providers.items():
            table = kube.server_config(namespace, **where | options)["providers"]["kubernetes"]
            tables[name] = table | {"type": "kubernetes"}
        config = {
            "providers": tables,
            "sandboxes": {"reconcile_seconds": 2, "default_limits": {"memory_mib": 128}},
        }
        return Server(config, prefix=kube.nodes[0].in_network if inside else ())

    return make
