"""Wrong kubeconfigs, options and permissions."""

import json
import socket

import pytest

from harness import Server
from harness.certificates import Authority

PODS = {"apiGroups": [""], "resources": ["pods"], "verbs": ["create", "get", "list", "watch", "delete"]}
OTHERS = {
    "apiGroups": ["", "networking.k8s.io"],
    "resources": ["configmaps", "networkpolicies"],
    "verbs": ["get", "create", "update"],
}


def account(kube, namespace, name, *rules):
    """Returns a kubeconfig for a service account with these rules."""
    named, rbac = {"metadata": {"name": name}}, f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}"
    kube.post(accounts := f"/api/v1/namespaces/{namespace}/serviceaccounts", named)
    kube.post(f"{rbac}/roles", named | {"rules": rules})
    subjects = [{"kind": "ServiceAccount", "name": name, "namespace": namespace}]
    kube.post(
        f"{rbac}/rolebindings", named | {"roleRef": {"kind": "Role", "name": name}, "subjects": subjects}
    )
    return kube.write_kubeconfig({"token": kube.post(f"{accounts}/{name}/token", {})["status"]["token"]})


def test_each_mistake_is_named_and_leaks_neither_a_secret_nor_a_pod(kube, serve, tmp_path):
    namespace = kube.new_namespace("access")
    (tmp_path / "broken").write_text("users: [{token: hidden-value, {\n")
    (tmp_path / "empty").touch()
    stranger = json.loads(kube.kubeconfig.read_text())
    stranger["clusters"][0]["cluster"]["certificate-authority"] = str(Authority(tmp_path).certificate)
    (tmp_path / "stranger").write_text(json.dumps(stranger))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        cases = {
            "missing": (tmp_path / "missing", "no such file"),
            "broken": (tmp_path / "broken", "malformed"),
            "empty": (tmp_path / "empty", "cannot use the kubeconfig"),
            "stranger": (tmp_path / "stranger", "certificate verify failed"),
            "closed": (
                kube.write_kubeconfig("admin", port=closed.getsockname()[1]),
                "cannot reach the Kubernetes",
            ),
            "token": (
                kube.write_kubeconfig({"token": "hidden-value"}),
                "does not accept the server's credentials",
            ),
            "no-rules": (account(kube, namespace, "no-rules"), 'cannot list resource "pods"'),
            "only-pods": (account(kube, namespace, "only-pods", PODS), 'resource "networkpolicies"'),
            "no-exec": (account(kube, namespace, "no-exec", PODS, OTHERS), "pods/exec"),
        }
        providers = {name: (namespace, {"kubeconfig": path}) for name, (path, _) in cases.items()}
        providers |= {"context": (namespace, {"context": "elsewhere"}), "namespace": ("absent", {})}
        expected = {name: text for name, (_, text) in cases.items()}
        expected |= {"context": "elsewhere", "namespace": '"absent" not found'}
        with serve(**providers) as server:
            problems = {info.name: info.problem for info in server.client().providers()}
            assert {name: text for name, text in problems.items() if expected[name] not in text} == {}
            assert "hidden-value" not in server.log + str(problems)
    assert kube.pods(namespace) == []


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"namespace": "../other"}, "kubernetes.namespace"),
        ({"isolation": "lightweight_vm"}, "needs a runtime_class"),
    ],
)
def test_a_bad_option_stops_the_server_with_its_name(options, named):
    with pytest.raises(AssertionError, match=named), Server({"providers": {"kubernetes": options}}):
        pass
