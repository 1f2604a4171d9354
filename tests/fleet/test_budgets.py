import asyncio
import random

import pytest

from baton_client import Refusal, Schedule
from baton_client.messages import Tally
from baton_fleet.robots import hash_key

pytestmark = pytest.mark.anyio
RARELY = 0.01  # a call every 6,000 s


async def add(coordinator, **schedule):
    return await coordinator.records.identity(hash_key(await coordinator.registry.add("arm", Schedule(**schedule))))


async def allowed(coordinator, robot):
    try:
        await coordinator.budgets.debit(robot)
    except Refusal as refusal:
        if refusal.code != "over_budget":
            raise
        return False
    return True


async def test_an_old_key_does_not_pass_for_a_new_robot_of_the_same_name(coordinator):
    old = await add(coordinator, calls_per_minute=60)
    await coordinator.registry.remove("arm")
    await add(coordinator)
    with pytest.raises(Refusal, match="revoked"):
        await coordinator.budgets.debit(old)
    coordinator.ledger.answered(old, 1)
    await coordinator.ledger.flush()
    assert (await coordinator.robot("arm")).calls == 0


async def test_racing_replicas_never_overspend_a_budget(connect):
    replicas = [await connect() for _ in range(3)]
    robot = await add(replicas[0], calls_per_minute=RARELY, burst=25)
    assert sum(await asyncio.gather(*(allowed(replicas[n % 3], robot) for n in range(200)))) == 25
    assert int((await replicas[0].robot("arm")).budget_left) == 0


@pytest.mark.parametrize("seed", range(3))
async def test_a_budget_follows_a_token_bucket_through_any_pattern_of_calls_and_refunds(
    coordinator, redis_server, seed
):
    rng = random.Random(seed)
    burst = tokens = rng.randint(1, 6)
    robot = await add(coordinator, calls_per_minute=RARELY, burst=burst)
    assert await allowed(coordinator, robot)
    tokens -= 1
    for _ in range(150):
        earned = rng.choice([0, 0, 0, 0.25, 0.5, 10])
        redis_server.client.hincrbyfloat("baton:robot:arm", "tokens_at", -earned * 6000 - 1)
        tokens = min(burst, tokens + earned)
        assert await allowed(coordinator, robot) == (tokens >= 1)
        if tokens >= 1 and rng.random() < 0.3:
            await coordinator.budgets.refund(robot)
        else:
            tokens -= tokens >= 1


async def test_the_retry_time_is_when_a_call_is_allowed_again(coordinator):
    robot = await add(coordinator, calls_per_minute=120, burst=1)
    await coordinator.budgets.debit(robot)
    with pytest.raises(Refusal) as refused:
        await coordinator.budgets.debit(robot)
    assert 0 < refused.value.retry_after_ms <= 500
    await asyncio.sleep(refused.value.retry_after_ms / 1000 + 0.005)
    assert await allowed(coordinator, robot)


async def test_while_redis_is_away_the_last_limit_holds_and_afterwards_it_is_told(
    coordinator, redis_server, monkeypatch
):
    monkeypatch.setattr("baton_fleet.budgets._RETRY_S", 0)
    robot = await add(coordinator, calls_per_minute=RARELY, burst=5)
    assert await allowed(coordinator, robot)
    redis_server.kill()
    assert [await allowed(coordinator, robot) for _ in range(6)] == [True] * 4 + [False] * 2
    redis_server.start()
    assert not await allowed(coordinator, robot)
    assert (await coordinator.robot("arm")).budget_left < 1


async def test_only_the_most_recent_risks_are_kept(coordinator):
    robot = await add(coordinator)
    for step in range(100):
        coordinator.ledger.tally(robot, Tally(local_risks=[0.25, 0.5], starved_ticks=2), step / 100, 0.5)
        if step % 40 == 0:
            await coordinator.ledger.flush()
    await coordinator.ledger.flush()
    status = await coordinator.robot("arm")
    assert (status.local_decisions, status.starved_ticks, len(status.recent_risks)) == (200, 200, 256)
    assert status.recent_risks[-3:] == [0.25, 0.5, 0.99]
