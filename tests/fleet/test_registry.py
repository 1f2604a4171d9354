import asyncio
import hashlib

import pytest
from redis.exceptions import RedisError

from baton_client import Refusal, Schedule
from baton_fleet.robots import hash_key
from baton_fleet.site import Site

pytestmark = pytest.mark.anyio


async def schedule_of(coordinator, key):
    return (await coordinator.records.identity(hash_key(key))).schedule


async def test_redis_holds_a_keys_hash_and_never_the_key(coordinator, redis_server):
    keys = [await coordinator.registry.add("arm", Schedule()), await coordinator.registry.replace_key("arm")]
    keys += (await coordinator.sites.apply(Site(robots={"other": None}))).keys.values()
    stored = b"".join(path.read_bytes() for path in redis_server.folder.rglob("*.aof"))
    for key in keys:
        assert hashlib.sha256(key.encode()).hexdigest().encode() in stored
        assert key.encode() not in stored


async def test_each_field_comes_from_the_nearest_level_but_no_level_lifts_a_pause_or_a_ceiling(coordinator):
    change = coordinator.registry.change_schedule
    await change("fleet", "", lambda _: {"burst": 1, "priority": 1, "guidance": 1, "local_fraction": 0.9})
    await change("group", "line", lambda _: {"burst": 2, "priority": 2, "max_local_fraction": 0.5, "paused": True})
    key = await coordinator.registry.add("arm", Schedule(burst=3, paused=False), "line")
    expected = Schedule(burst=3, priority=2, guidance=1, local_fraction=0.5, max_local_fraction=0.5, paused=True)
    status = await coordinator.robot("arm")
    assert await schedule_of(coordinator, key) == status.schedule == expected
    assert [status.schedule_from[f] for f in ("burst", "priority", "guidance", "paused")] == [
        *("robot", "group", "fleet", "group")
    ]
    with pytest.raises(Refusal, match=r"at most max_local_fraction, 0\.5"):
        await change("robot", "arm", lambda old: old | {"local_fraction": 0.6})
    with pytest.raises(Refusal, match="still has robots"):
        await coordinator.registry.remove_group("line")
    await coordinator.registry.describe("arm", group=None)
    assert await schedule_of(coordinator, key) == Schedule(burst=3, priority=1, guidance=1, local_fraction=0.9)


async def test_concurrent_changes_from_several_processes_all_hold(connect):
    coordinators = [await connect() for _ in range(3)]
    await coordinators[0].registry.add("arm", Schedule(burst=1))
    grow = lambda old: {"burst": old["burst"] + 1}  # noqa: E731
    await asyncio.gather(*(each.registry.change_schedule("robot", "arm", grow) for each in coordinators * 30))
    assert (await coordinators[0].robot("arm")).schedule.burst == 91
    assert len(await coordinators[0].database.audit_trail(None, 1000)) == 91


async def test_a_site_is_applied_whole_or_not_at_all_and_exports_as_it_was_given(coordinator):
    document = {
        "format": 1,
        "fleet": {"mode": "risk"},
        "groups": {"line": {"calls_per_minute": 60.0}},
        "robots": {"a": {"group": "line", "schedule": {"calls_per_minute": None}}, "b": {}},
    }
    sites = coordinator.sites
    assert (await sites.apply(Site(**document), dry_run=True)).keys == {"a": "", "b": ""}
    keys = (await sites.apply(Site(**document))).keys
    exported, etag = await sites.export()
    assert exported == document
    assert await schedule_of(coordinator, keys["a"]) == Schedule(mode="risk")
    with pytest.raises(Refusal, match="no group named 'lime'"):
        await sites.apply(Site(robots={"b": {"schedule": {"paused": True}}, "c": {"group": "lime"}}, remove=["a"]))
    assert not any((await sites.apply(Site(**document), prune=True, if_match=etag)).model_dump().values())
    pruned = await sites.apply(Site(robots={"b": None}), prune=True, if_match=etag)
    assert (pruned.changed, pruned.removed) == (["fleet"], ["group line", "robot a"])
    with pytest.raises(Refusal, match="changed since"):
        await sites.apply(Site(**document), if_match=etag)
    assert await schedule_of(coordinator, keys["b"]) == Schedule()


async def test_applying_a_site_lifts_a_pause_only_if_it_says_so(coordinator):
    key = await coordinator.registry.add("arm", Schedule(paused=True))
    for given, paused in (({"burst": 2}, True), ({"paused": False}, False)):
        await coordinator.sites.apply(Site(robots={"arm": {"schedule": given}}), prune=True)
        assert (await schedule_of(coordinator, key)).paused == paused


async def test_an_acknowledged_write_survives_a_killed_redis(coordinator, connect, redis_server):
    redis_server.client.config_set("appendfsync", "everysec")  # as Baton runs it
    key = await coordinator.registry.add("arm", Schedule())
    await coordinator.registry.change_schedule("robot", "arm", lambda _: {"paused": True})
    assert redis_server.client.info("commandstats")["cmdstat_waitaof"]["calls"] == 2
    redis_server.kill()
    redis_server.start()
    assert (await schedule_of(await connect(), key)).paused


async def test_state_in_format_1_opens_whole(connect, redis_server):
    key_hash, raw = hashlib.sha256(b"btn_key").hexdigest(), redis_server.client
    schedule = (
        '{"mode":"risk","local_fraction":0.5,"max_local_fraction":0.75,"risk_threshold":0.5,"gap_factor":1.5,'
        '"calls_per_minute":60.0,"burst":4,"priority":0,"guidance":1.0,"paused":true}'
    )
    fields = {"key_hash": key_hash, "schedule": schedule, "created_at": "2027-01-02T09:00:00+00:00", "calls": 3}
    raw.mset({"baton:format": "1", f"baton:key:{key_hash}": "arm"})
    raw.hset("baton:robot:arm", mapping={**fields, "local_decisions": 9, "tokens": 0.5, "tokens_at": 1.5})
    raw.zadd("baton:robots", {"arm": 0})
    raw.rpush("baton:risks:arm", 0.25, 0.75)
    coordinator, _ = await asyncio.gather(connect(), connect())
    status = await coordinator.robot("arm")
    assert (status.calls, status.local_decisions, status.budget_left, status.recent_risks) == (3, 9, 4, [0.25, 0.75])
    assert await schedule_of(coordinator, "btn_key") == Schedule.model_validate_json(schedule)
    await coordinator.registry.change_schedule("fleet", "", lambda _: {"priority": 7, "burst": 9})
    assert (await schedule_of(coordinator, "btn_key")).model_dump(include={"priority", "burst"}) == {
        "priority": 7,
        "burst": 4,
    }


async def test_state_in_format_2_opens_whole(connect, redis_server):
    key_hash, raw = hashlib.sha256(b"btn_key").hexdigest(), redis_server.client
    raw.mset({"baton:format": "2", f"baton:key:{key_hash}": "arm"})
    raw.hset("baton:schedules", mapping={"*fleet": '{"burst": 2}', "line": '{"priority": 3}'})
    fields = {"key_hash": key_hash, "group": "line", "schedule": '{"paused": true}', "refused:late": 5, "risk": 0.5}
    raw.hset("baton:robot:arm", mapping={**fields, "created_at": "2027-01-02T09:00:00+00:00"})
    for index in ("baton:robots", "baton:group:line"):
        raw.zadd(index, {"arm": 0})
    coordinator = await connect()
    status = await coordinator.robot("arm")
    assert (status.group, status.refusals, await coordinator.records.ids("line")) == ("line", {"late": 5}, ["arm"])
    assert await schedule_of(coordinator, "btn_key") == Schedule(burst=2, priority=3, paused=True)


async def test_state_from_a_newer_release_is_left_alone(connect, redis_server):
    redis_server.client.set("baton:format", "3")
    with pytest.raises(RedisError, match="format 2 or before, got '3'"):
        await connect()
    assert redis_server.client.get("baton:format") == "3"
