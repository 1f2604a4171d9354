"""Metrics and logs."""

import base64
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.network import DEMO, Replica, demo_engine
from tests.samples import as_json, encoded, eventually, observation, plain_client, with_scene


def samples(http, path="/metrics"):
    families = text_string_to_metric_families(http.get(path).raise_for_status().text)
    return {(s.name.removeprefix("baton_"), *s.labels.values()): s.value for family in families for s in family.samples}


def test_metrics_add_up_over_replicas_and_outlive_them(redis_server):
    told = {"risk": 0.95, "local_risks": [0.05, 0.15], "ticks": 20, "starved_ticks": 3, "due_ms": 0.001}
    with Replica(demo_engine(), DEMO, redis_server.url) as staying, staying.http() as http:
        with Replica(demo_engine(), DEMO, redis_server.url) as leaving:
            for replica in (staying, leaving):
                with plain_client(replica.url) as robot:
                    robot.infer(observation())
                    robot.infer(observation(baton=told))
                    with pytest.raises(RuntimeError):
                        robot.infer(observation(state=[0]))
            assert samples(http)["replicas", "demo"] == 2
        eventually(lambda: samples(http)["calls_total", "demo"] == 4)
        found = samples(http)
    counted = {"local_decisions_total": 4, "ticks_total": 40, "starved_ticks_total": 6, "deadline_misses_total": 2}
    counted |= {"batch_size_sum": 4, "risk_count": 6, "queue_seconds_count": 4, "compute_seconds_count": 4}
    assert {name: found[name, "demo"] for name in counted} == counted
    assert (found["refusals_total", "invalid", "demo"], found["risk_bucket", "0.1", "demo"]) == (2, 2)
    parts = sum(found[f"{stage}_seconds_sum", "demo"] for stage in ("preprocess", "queue", "compute"))
    assert 0 < parts <= found["call_seconds_sum", "demo"]
    assert 0 < found["headroom_ratio", "demo"] <= 1


def test_beyond_loopback_metrics_need_an_operators_token(redis_server):
    with Replica(demo_engine(), DEMO, redis_server.url, "0.0.0.0") as replica, replica.http() as http:
        for path in ("/metrics", "/admin/metrics"):
            sent = (
                None,
                {"Authorization": f"Api-Key {replica.enrol(f'arm-{len(path)}')}"},
                {"Authorization": "Bearer token"},
            )
            assert [http.get(path, headers=headers).status_code for headers in sent] == [401, 401, 200]


def test_the_log_names_robots_and_requests_and_holds_no_key_or_image(service, http, enrol):
    def events():
        lines = map(json.loads, service.settings.log_file.read_text().splitlines())
        return [(event["message"], event["request"]) for event in lines if event.get("robot") == robot]

    robot, key = enrol()
    image = base64.b64encode(encoded(observation()["images"]["scene"])).decode()[:500]
    with plain_client(service.settings.url, key) as client:
        socket = client.hello["socket"]
        client.infer(observation())
        with pytest.raises(RuntimeError, match=image[:20]):
            client.infer(observation(**with_scene(image)))
    eventually(lambda: len(events()) == 3)
    headers = {"Authorization": f"Api-Key {key}", "X-Request-Id": "trace-7"}
    assert http.post("/v1/policies/demo/act", json={}, headers=headers).headers["x-request-id"] == "trace-7"
    http.post("/v1/policies/demo/act", json=as_json(observation()), headers=headers | {"X-Request-Id": '"}'})
    assert events() == [
        ("connected", socket),
        ("refused", f"{socket}.1"),
        ("disconnected", socket),
        ("refused", "trace-7"),
    ]
    for _ in range(30):
        http.post("/v1/policies/demo/act", json={}, headers=headers)
    assert len(events()) < 12
    for log in (service.settings.log_file, service.settings.data_dir / "service.log"):
        assert not [secret for secret in (key, image[:20], service.settings.admin_token) if secret in log.read_text()]
