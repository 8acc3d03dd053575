"""A CNI plug-in that enforces deny-all egress policies, but only in namespaces named `enforced...`."""

import json
import os
import sys

RULES = """
table inet confined {
    chain output {
        type filter hook output priority 0; policy drop
        oifname lo accept
        tcp flags & (syn | ack) == syn reject with tcp reset
        meta l4proto tcp accept
    }
}
"""


def is_confined(config, namespace, pod):
    import http.client
    import ssl

    tls = ssl.create_default_context(cafile=config["authority"])
    tls.load_cert_chain(config["certificate"], config["key"])
    api = http.client.HTTPSConnection(config["server"], context=tls, timeout=60)

    def get(path):
        api.request("GET", path)
        return json.load(api.getresponse())

    labels = get(f"/api/v1/namespaces/{namespace}/pods/{pod}")["metadata"].get("labels", {})
    policies = get(f"/apis/networking.k8s.io/v1/namespaces/{namespace}/networkpolicies")["items"]
    return any(
        spec["podSelector"].get("matchLabels", {}).items() <= labels.items()
        for spec in (policy["spec"] for policy in policies)
        if "Egress" in spec["policyTypes"] and not spec.get("egress")
    )


def main():
    config = json.load(sys.stdin)
    if os.environ["CNI_COMMAND"] == "ADD":
        pod = dict(pair.split("=", 1) for pair in os.environ["CNI_ARGS"].split(";"))
        namespace = pod["K8S_POD_NAMESPACE"]
        if namespace.startswith("enforced") and is_confined(config, namespace, pod["K8S_POD_NAME"]):
            import subprocess

            nft = ["nsenter", f"--net={os.environ['CNI_NETNS']}", "nft", "-f", "-"]
            subprocess.run(nft, input=RULES, text=True, check=True)
        json.dump(config["prevResult"], sys.stdout)


if __name__ == "__main__":
    main()
