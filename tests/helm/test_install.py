"""Helm against a real kube-apiserver, on loopback. No operator or kubelet runs, so no pod starts.

KUBERAY_CRD names KubeRay's `ray.io_rayservices.yaml`. Without it, a RayService's own fields go unchecked.
"""

import contextlib
import json
import os
import subprocess

import pytest
import trustme
import yaml

from baton_service.deploy.environment import free_port
from tests.helm.chart import CHART, DEMO, helm
from tests.samples import eventually, program

EVERYTHING = {
    "bridges": {"groot": {}, "lerobot": {"semantics": "v1"}},
    "ingress": {"enabled": True, "host": "baton.example.com", "tlsSecret": "tls", "className": "nginx"},
    "monitoring": {"serviceMonitor": True, "alerts": True, "dashboard": True, "labels": {"release": "prometheus"}},
    "networkPolicy": {"clients": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]},
    "hub": {"token": "hf_example"},
}
VALUES = {
    "default": {},
    "demo": DEMO,
    "external-redis": {
        "redis": {"external": {"host": "redis.example.com", "passwordSecret": "redis", "caSecret": "ca"}},
        "secrets": {"existing": "mine"},
        "modelCache": {"existingClaim": "models"},
    },
    "vllm": {"policies": {"n17": {"checkpoint": "org/n17", "vllm": True, "camera_size": [480, 640]}}, **EVERYTHING},
}


def kubectl(*arguments, text=None):
    return subprocess.run([program("kubectl"), *arguments], input=text, capture_output=True, text=True, timeout=60)


def any_fields(group, kind):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions, plural = [{"name": "v1", "served": True, "storage": True, "schema": schema}], f"{kind.lower()}s"
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": versions}
    about = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    return json.dumps({**about, "metadata": {"name": f"{plural}.{group}"}, "spec": spec})


@pytest.fixture(scope="module", autouse=True)
def api_server(tmp_path_factory):
    folder, (port, store, peer) = tmp_path_factory.mktemp("kubernetes"), (free_port() for _ in range(3))
    (authority := trustme.CA()).issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "pem")
    authority.cert_pem.write_to_path(folder / "ca")
    (folder / "tokens").write_text("secret,admin,admin,system:masters\n")
    config = {
        "clusters": [{"name": "c", "cluster": {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca"}}],
        "users": [{"name": "u", "user": {"token": "secret"}}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
    }
    (folder / "config").write_text(json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "x", **config}))
    store_url = f"http://127.0.0.1:{store}"
    commands = [
        f"{program('etcd')} --listen-client-urls={store_url} --advertise-client-urls={store_url}"
        f" --listen-peer-urls=http://127.0.0.1:{peer}",
        f"{program('kube-apiserver')} --etcd-servers={store_url} --bind-address=127.0.0.1 --secure-port={port}"
        " --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/16"
        " --tls-cert-file=pem --tls-private-key-file=pem --token-auth-file=tokens --service-account-issuer=test"
        " --service-account-key-file=pem --service-account-signing-key-file=pem"
        " --disable-admission-plugins=ServiceAccount",
    ]
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(folder / "config"))
        patch.setenv("KUBECACHEDIR", str(folder / "cache"))
        log = stack.enter_context((folder / "log").open("w"))
        for command in commands:
            stack.callback(stack.enter_context(subprocess.Popen(command.split(), cwd=folder, stderr=log)).kill)
        eventually(lambda: not kubectl("get", "--raw", "/readyz").returncode, 60)
        kinds = [("monitoring.coreos.com", "ServiceMonitor"), ("monitoring.coreos.com", "PrometheusRule")]
        if real := os.environ.get("KUBERAY_CRD"):
            kubectl("apply", "--server-side", "-f", real).check_returncode()
        for kind in kinds if real else [*kinds, ("ray.io", "RayService")]:
            kubectl("apply", "-f", "-", text=any_fields(*kind)).check_returncode()
        kubectl("wait", "--for=condition=Established", "crd", "--all").check_returncode()
        yield


def held(namespace, kinds):
    return json.loads(kubectl("-n", namespace, "get", kinds, "-o", "json").stdout)["items"]


@pytest.mark.parametrize("name", VALUES)
def test_it_installs_upgrades_and_uninstalls(name):
    space = f"baton-{name}"
    kubectl("create", "namespace", space).check_returncode()
    kubectl("label", "namespace", space, "pod-security.kubernetes.io/enforce=restricted").check_returncode()
    assert "baton robots add" in helm("install", "site", CHART, "-n", space, values=VALUES[name])
    (before,), secrets = held(space, "rayservices"), held(space, "secrets")

    cluster = before["spec"]["rayClusterConfig"]
    pods = [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]
    pods += [owner["spec"]["template"] for owner in held(space, "deployments")]
    pods.append(yaml.safe_load(helm("get", "hooks", "site", "-n", space)))
    for owner in held(space, "statefulsets"):
        pods.append(owner["spec"]["template"])
        pods[-1]["spec"]["volumes"] = [{"name": "data", "emptyDir": {}}]
    listed = [{**pod, "apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"p{n}"}} for n, pod in enumerate(pods)]
    admitted = kubectl("-n", space, "create", "--dry-run=server", "-f", "-", text="\n".join(map(json.dumps, listed)))
    assert (admitted.stdout.count("created"), admitted.stderr) == (len(pods), "")

    changed = VALUES[name] | {"policies": {"pick": {"checkpoint": "org/pick-2", "replicas": 3}}}
    helm("upgrade", "site", CHART, "-n", space, values=changed)
    (after,) = held(space, "rayservices")
    assert "org/pick-2" in after["spec"]["serveConfigV2"]
    assert after["spec"]["rayClusterConfig"] == cluster
    assert [budget["spec"]["minAvailable"] for budget in held(space, "poddisruptionbudgets")] == [2]
    made, kept = ([s["data"] for s in found if s["type"] == "Opaque"] for found in (secrets, held(space, "secrets")))
    assert made == kept
    assert len(made) == (name != "external-redis")

    helm("uninstall", "site", "-n", space)
    assert not held(space, "rayservices,all,secrets,networkpolicies,ingresses,poddisruptionbudgets,prometheusrules")


@pytest.mark.skipif("KUBERAY_CRD" not in os.environ, reason="needs KubeRay's CRD")
def test_the_real_crd_would_catch_a_wrong_field():
    with pytest.raises(RuntimeError, match="efect"):
        helm("install", "wrong", CHART, values={"head": {"tolerations": [{"efect": "NoSchedule"}]}})
