"""Commands and creates in a two-node cluster on this machine, against what Kubernetes itself offers."""

import asyncio
import time
from pathlib import Path

from kubernetes_asyncio import client, config
from kubernetes_asyncio.stream import WsApiClient

from benchmarks.report import Report, milliseconds
from harness import Server, wait_until
from harness.bridges import inside
from harness.cluster import Cluster
from sandyard import Client

TRIVIAL, CREATE = "trivial command in a pod, ms", "create to first output in a pod, ms"
OURS, RELAYED, EXEC = "Sandyard, by the pod's address", "Sandyard, by the relay", "Kubernetes exec API"
WARM, COLD = "Sandyard, warm pool", "Sandyard, new pod"
COMMANDS, CREATES = 50, 10
#: Lets the kubelet finish with the last pod, so that no sample pays for the one before.
SETTLE_SECONDS = 2


def run(report: Report) -> None:
    with Cluster() as cluster:
        namespace, node = cluster.new_namespace("bench"), cluster.nodes[0]
        kubeconfig = cluster.write_kubeconfig("admin", inside=True)
        settings = cluster.server_config(
            namespace, kubeconfig=kubeconfig, trusted_network=True, reach="direct"
        )
        providers = settings["providers"]
        providers["relayed"] = providers["kubernetes"] | {"type": "kubernetes", "reach": "relay"}
        settings["profiles"] = {"warm": {"provider": "kubernetes"}}
        with Server(settings, prefix=node.in_network) as server:
            yard = server.client()
            for subject, provider in ((OURS, "kubernetes"), (RELAYED, "relayed")):
                with yard.create(provider=provider) as box:
                    time.sleep(SETTLE_SECONDS)
                    assert box.exec(["true"]).exit_code == 0
                    report.add(
                        TRIVIAL, subject, *(milliseconds(lambda: box.exec(["true"])) for _ in range(COMMANDS))
                    )
                    if subject == OURS:
                        execs = _execs(kubeconfig, *box.info.provider_ref.split("/"))
                        report.add(TRIVIAL, EXEC, *inside(node.pid, asyncio.run, execs))
            report.add(CREATE, COLD, *(_create(yard) for _ in range(CREATES)))
            yard.admin.set_pool("warm", 1)
            for _ in range(CREATES):
                wait_until(lambda: yard.admin.pools()[0].ready == 1)
                report.add(CREATE, WARM, _create(yard))
    report.at_least("trivial command, against the Kubernetes exec API", report.ratio(TRIVIAL, EXEC, OURS), 10)
    report.at_least("create from a warm pool, against a new pod", report.ratio(CREATE, COLD, WARM), 20)


def _create(yard: Client) -> float:
    time.sleep(SETTLE_SECONDS)
    start = time.perf_counter()
    with yard.create(profile="warm") as box:
        assert box.exec(["echo", "hi"]).stdout == b"hi\n"
        return (time.perf_counter() - start) * 1000


async def _execs(kubeconfig: Path, namespace: str, pod: str) -> list[float]:
    await config.load_kube_config(str(kubeconfig), client_configuration=(found := client.Configuration()))
    samples = []
    async with WsApiClient(found) as api:
        for _ in range(COMMANDS):
            start = time.perf_counter()
            connecting = await client.CoreV1Api(api).connect_get_namespaced_pod_exec(
                pod, namespace, container="sandbox", command=["true"], stdout=True, _preload_content=False
            )
            async with connecting as socket:
                frames = [message.data async for message in socket]
            samples.append((time.perf_counter() - start) * 1000)
            assert b"Success" in frames[-1], frames
    return samples
