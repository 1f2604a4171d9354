import httpx
import pytest

from baton_client import Robot, RobotStop, Schedule
from tests.samples import PROMPT, eventually, observation, plain_client


def test_a_robot_can_be_added_shown_listed_and_removed(admin):
    added = admin.post("/robots", json={"id": "arm-1"})
    assert (added.status_code, added.json().keys()) == (201, {"id", "key"})
    assert admin.post("/robots", json={"id": "arm-1"}).status_code == 409
    shown = admin.get("/robots/arm-1")
    assert shown.json()["schedule"] == Schedule().model_dump()
    assert added.json()["key"] not in shown.text
    assert "key_hash" not in shown.text
    assert shown.json() in admin.get("/robots").json()["robots"]
    assert admin.delete("/robots/arm-1").status_code == 204
    assert [admin.request(verb, "/robots/arm-1").status_code for verb in ("GET", "DELETE")] == [404, 404]
    assert admin.patch("/robots/arm-1/schedule", json={}).status_code == 404


def test_patch_keeps_other_fields_and_put_resets_them(admin, enrol):
    path = f"/robots/{enrol(mode='risk', calls_per_minute=30)[0]}/schedule"
    patched = admin.patch(path, json={"local_fraction": 0.5, "calls_per_minute": None}).json()
    assert patched == admin.get(path).json() == Schedule(mode="risk", local_fraction=0.5).model_dump()
    assert admin.put(path, json={"burst": 3}).json() == admin.get(path).json() == Schedule(burst=3).model_dump()


@pytest.mark.parametrize("verb", ["PUT", "PATCH"])
@pytest.mark.parametrize(
    ("body", "error"),
    [
        ('{"local_fraction": 80}', "local_fraction: Input should be less than or equal to 1, got 80"),
        ('{"local_fraction": NaN}', "local_fraction: Input should be a finite number, got nan"),
        ('{"pause": true}', "pause: there is no such field"),
        ('{"mode": "local"}', "mode: Input should be 'remote', 'fixed' or 'risk', got 'local'"),
        ('{"local_fraction": 0.9, "max_local_fraction": 0.5}', "expected at most max_local_fraction, 0.5, got 0.9"),
        ("{", "JSON"),
    ],
)
def test_a_bad_schedule_is_named_and_changes_nothing(admin, verb, body, error):
    admin.post("/robots", json={"id": "steady", "schedule": {"burst": 7}})
    reply = admin.request(verb, "/robots/steady/schedule", content=body, headers={"Content-Type": "application/json"})
    assert reply.status_code == 422
    assert error in reply.json()["detail"]
    assert admin.get("/robots/steady/schedule").json() == Schedule(burst=7).model_dump()


@pytest.mark.parametrize("robot_id", ["", "a/b", "..", "a:b", "a\n", "x" * 65, 7])
def test_ids_that_would_not_stay_text_in_urls_and_keys_are_refused(admin, robot_id):
    reply = admin.post("/robots", json={"id": robot_id})
    assert (reply.status_code, reply.json()["detail"][:8]) == (422, "body.id:")


def routes_of(http):
    return [(verb, path) for path, verbs in http.get("/openapi.json").json()["paths"].items() for verb in verbs]


def test_every_route_needs_the_admin_token(service, enrol):
    robot_id, key = enrol()
    with httpx.Client(base_url=f"{service.settings.url}/admin", trust_env=False) as http:
        routes = routes_of(http)
        assert len(routes) >= 7
        for verb, path in routes:
            for credential in ("", "Bearer", "Bearer wrong", f"Bearer {key}", f"Api-Key {key}"):
                reply = http.request(
                    verb,
                    path.format(id=robot_id, hash="0" * 64, group="g"),
                    json={},
                    headers={"Authorization": credential},
                )
                assert reply.status_code == 401, (verb, path, credential)


def test_the_read_only_token_reads_everything_and_writes_nothing(service, enrol):
    robot_id, token = enrol()[0], (service.settings.data_dir / "read-token").read_text().strip()
    headers = {"Authorization": f"Bearer {token}"}
    with httpx.Client(base_url=f"{service.settings.url}/admin", headers=headers, trust_env=False) as http:
        for verb, path in routes_of(http):
            status = http.request(verb, path.format(id=robot_id, hash="0" * 64, group="none"), json={}).status_code
            assert status == (403 if verb != "get" else 404 if "{group}" in path else 200), (verb, path)


def test_an_etag_stops_a_lost_update(admin, enrol):
    path = f"/robots/{enrol()[0]}/schedule"
    read = {"If-Match": admin.get(path).headers["etag"]}
    first, second = (admin.patch(path, json={"burst": burst}, headers=read) for burst in (2, 3))
    assert (first.status_code, second.status_code, second.json()["code"]) == (200, 412, "stale")
    again = admin.patch(
        path, json={"priority": 1}, params={"inherit": "burst"}, headers={"If-Match": first.headers["etag"]}
    )
    assert again.json() == Schedule(priority=1).model_dump()


def test_pages_cover_a_group_once_and_the_audit_trail_names_who_did_what(admin):
    ids = [f"paged-{number:02}" for number in range(25)]
    site = {"groups": {"paged": {}}, "robots": {robot: {"group": "paged"} for robot in ids}}
    admin.post("/site", json=site, headers={"From": "night shift"}).raise_for_status()
    seen, after = [], {}
    for _ in range(3):
        page = admin.get("/robots", params={"group": "paged", "limit": 10, **after}).json()
        seen, after = seen + [robot["id"] for robot in page["robots"]], {"after": page["next"]}
    assert (seen, after) == (ids, {"after": None})
    newer = admin.get("/audit", params={"limit": 25}).json()
    (older,) = admin.get("/audit", params={"limit": 1, "before": newer["next"]}).json()["entries"]
    assert [entry["target"] for entry in newer["entries"]] == [f"robot {robot}" for robot in reversed(ids)]
    assert (older["actor"], older["action"], older["target"]) == ("night shift", "add", "group paged")


def test_a_groups_pause_reaches_its_connected_robots_and_a_misspelt_one_is_refused(service, admin, enrol):
    admin.put("/groups/line/schedule", json={}).raise_for_status()
    robot_id, key = enrol(paused=False)
    with Robot(service.settings.url, key, stepped=True) as robot:
        eventually(lambda: admin.patch(f"/robots/{robot_id}", json={"group": "line"}).json()["connected"])
        assert admin.patch("/groups/lime/schedule", json={"paused": True}).status_code == 404
        admin.patch("/groups/line/schedule", json={"paused": True})
        eventually(lambda: robot.schedule.paused)


@pytest.mark.parametrize("verb", ["POST", "DELETE"])
def test_rotating_or_revoking_a_key_closes_its_sockets_and_keeps_the_robot(service, admin, enrol, verb):
    robot_id, key = enrol(burst=7)
    with plain_client(service.settings.url, key) as robot:
        reply = admin.request(verb, f"/robots/{robot_id}/key").raise_for_status()
        with pytest.raises(RuntimeError, match=r"^unauthorized"):
            robot.receive()
    assert admin.get(f"/robots/{robot_id}").json()["has_key"] == (verb == "POST")
    with plain_client(
        service.settings.url, (reply if verb == "POST" else admin.post(reply.url)).json()["key"]
    ) as robot:
        assert robot.hello["schedule"]["burst"] == 7


def test_a_robots_status_shows_its_calls_refusals_ticks_and_outcomes(service, admin, enrol):
    robot_id, key = enrol(calls_per_minute=0.1, burst=2)
    with Robot(service.settings.url, key, stepped=True, timeout_s=30) as robot, robot.episode(PROMPT) as episode:
        with pytest.raises(RobotStop):
            [robot.act(observation()) for _ in range(20)]
        episode.success = False
    expected = {"calls": 2, "refusals": {"over_budget": 1}, "ticks": 16, "starved_ticks": 1, "failures": 1}
    eventually(lambda: expected.items() <= admin.get(f"/robots/{robot_id}").json().items())
    assert admin.get(f"/robots/{robot_id}").json()["latency_ms"] > 0
