"""What the chart renders, checked against the code that reads it."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import ray
import yaml
from ray.serve._private.constants import HTTP_PROXY_TIMEOUT
from ray.serve.schema import ServeDeploySchema

from baton_service.bridges.settings import GrootBridgeSettings, LeRobotBridgeSettings
from baton_service.deploy import cluster
from baton_service.deploy.environment import ray_environment
from baton_service.settings import PolicySettings, ServiceSettings
from tests.helm.chart import CHART, DEMO, ray_service, render, serve_config
from tests.network import DEMO as DEMO_POLICY
from tests.samples import program

PICK = {"checkpoint": "org/pick", "replicas": 2, "max_replicas": 4, "control_hz": 30, "mapping": "libero"}
SITE = {"policies": {"pick": PICK, "n17": {"checkpoint": "org/n17", "vllm": True}}, "defaultPolicy": "pick"}


def applications(values):
    return {application["name"]: application for application in serve_config(values)["applications"]}


def test_no_change_to_policies_or_bridges_needs_a_second_cluster_or_restarts_another_policy():
    policies = {"pick": PICK | {"max_replicas": 8}, "n17": {"checkpoint": "org/n17-b"}, "new": {"checkpoint": "demo"}}
    changed = SITE | {"policies": policies, "bridges": {"groot": {}}, "rollout": {"surgePercent": 50}}
    assert ray_service(changed)["rayClusterConfig"] == ray_service(SITE)["rayClusterConfig"]
    before, after = applications(SITE), applications(changed)
    assert [name for name in before if before[name].get("args") != after[name].get("args")] == ["policy-n17"]
    assert after["admin"]["deployments"][0]["user_config"] == {"policies": ["pick", "n17", "new"]}


def test_serve_accepts_it_and_only_workers_have_what_each_replica_asks_for():
    values = SITE | {"bridges": {"groot": {}, "lerobot": {"semantics": "v1"}}}
    config, layout = serve_config(values), ray_service(values)["rayClusterConfig"]
    ServeDeploySchema.model_validate(config)
    offered = {name for group in layout["workerGroupSpecs"] for name in group["resources"]}
    for application in config["applications"]:
        (deployment,) = application["deployments"]
        built = getattr(cluster, application["import_path"].partition(":")[2])(application.get("args", {}))
        assert built._bound_deployment.name == deployment["name"]
        (asked,) = deployment["ray_actor_options"]["resources"]
        assert asked in offered
        assert deployment["ray_actor_options"].get("num_gpus", 0) == application["name"].startswith("policy-")
    assert "resources" not in layout["headGroupSpec"]
    assert ray.__version__.startswith(layout["rayVersion"].rpartition(".")[0])
    (vllm,) = (service for service in render(values, "Service") if "vllm" in service["metadata"]["name"])
    assert config["applications"][1]["args"]["settings"]["backbone"] == f"http://{vllm['metadata']['name']}:8001"


def test_proxy_may_take_as_long_to_start_as_serve_waits_for_it():
    shared = yaml.safe_load((CHART / "files/ray-environment.yaml").read_text())
    assert float(shared["RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S"]) >= HTTP_PROXY_TIMEOUT


def test_pods_get_what_the_launcher_gives_ray_and_outlast_its_drain(tmp_path):
    own = ray_environment(tmp_path, ServiceSettings(policy=DEMO_POLICY))
    shared = yaml.safe_load((CHART / "files/ray-environment.yaml").read_text())
    assert [name for name in shared if shared[name] != own[name]] in ([], ["RAY_SERVE_HAPROXY_MAXCONN"])
    for group in ray_service(DEMO)["rayClusterConfig"]["workerGroupSpecs"]:
        pod = group["template"]["spec"]
        variables = {each["name"]: each.get("value") for each in pod["containers"][0]["env"]}
        assert variables.items() >= shared.items()
        assert pod["terminationGracePeriodSeconds"] > int(variables["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        ours = {name.removeprefix("BATON_").lower() for name in variables if name.startswith("BATON_")}
        assert ours <= cluster.ClusterSettings.model_fields.keys()


def test_the_schema_knows_every_setting():
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]
    known, bridges = schema["policies"]["additionalProperties"]["properties"], schema["bridges"]["properties"]
    assert known.keys() ^ PolicySettings.model_fields.keys() == {"name", "worker_group", "vllm"}
    assert bridges["groot"]["properties"].keys() ^ GrootBridgeSettings.model_fields.keys() == {"host"}
    assert bridges["lerobot"]["properties"].keys() ^ LeRobotBridgeSettings.model_fields.keys() == {
        "host",
        "key",
        "zenoh_config",
    }


@pytest.mark.parametrize(
    ("values", "error"),
    [
        ({"policies": {"a": {"checkpoint": "x", "guidence": 1}}}, "guidence"),
        ({"polices": {}}, "polices"),
        ({"policies": SITE["policies"]}, r"defaultPolicy: expected one of \[n17 pick\]"),
        ({"policies": {"a": {"checkpoint": "x", "worker_group": "h100"}}}, r"worker_group: expected one of \[gpu\]"),
        ({"policies": {"a": PICK | {"max_replicas": 1}}}, "max_replicas: expected at least 2, got 1"),
        ({"bridges": {"lerobot": {}}}, "semantics"),
        ({"ingress": {"enabled": True, "host": "a.example.com"}}, "ingress.tlsSecret"),
    ],
)
def test_a_mistake_is_named(values, error):
    with pytest.raises(RuntimeError, match=error):
        render(values)


def test_the_vllm_pod_runs_the_exported_command(tmp_path):
    (deployment,) = render(SITE | {"vllm": {"extraArgs": ["--dtype", "two words"]}}, "Deployment")
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    (tmp_path / "serve").write_text("printf '%s|' '{\"task\":1}'")
    command = [part.replace("/work", str(tmp_path)) for part in container["command"]] + container["args"]
    assert subprocess.check_output(command, text=True) == '{"task":1}|--host|0.0.0.0|--dtype|two words|'


def test_alerts_pass_promtool_and_fire_when_they_should(tmp_path):
    (rule,) = render({"monitoring": {"alerts": True}}, "PrometheusRule")
    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]]
    dashboard = {
        "groups": [{"name": "panels", "rules": [{"record": f"q{n}", "expr": q} for n, q in enumerate(queries)]}]
    }
    for name, document in (("rules.yaml", rule["spec"]), ("panels.yaml", dashboard)):
        (tmp_path / name).write_text(yaml.safe_dump(document))
    (tmp_path / "cases.yaml").write_text((Path(__file__).parent / "alerts.yaml").read_text())
    for arguments in (["check", "rules", "rules.yaml", "panels.yaml"], ["test", "rules", "cases.yaml"]):
        subprocess.run([program("promtool"), *arguments], cwd=tmp_path, check=True)


def test_alerts_and_the_dashboard_name_metrics_that_exist(service, admin):
    exposed = admin.get(f"{service.settings.url}/admin/metrics").text
    subprocess.run([program("promtool"), "check", "metrics"], input=exposed, text=True, check=True)
    used = re.findall(r"baton_\w+", "".join(path.read_text() for path in (CHART / "files").iterdir()))
    assert set(used) <= set(re.findall(r"^baton_\w+", exposed, re.MULTILINE))
