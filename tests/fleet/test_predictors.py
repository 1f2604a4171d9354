import asyncio
import dataclasses

import pytest

from baton_client import Refusal
from baton_client.bundle import Bundle
from baton_fleet.coordinator import Coordinator
from baton_fleet.publications import assign
from baton_service.demo import PREDICTOR

pytestmark = pytest.mark.anyio
BUNDLE = Bundle.load(PREDICTOR)
FINGERPRINT = BUNDLE.manifest.policy_fingerprint


@pytest.fixture
def predictors(coordinator):
    return coordinator.predictors


def small(name):
    return dataclasses.replace(
        BUNDLE,
        model=name.encode(),
        banks=BUNDLE.banks[:1],
        manifest=BUNDLE.manifest.model_copy(update={"tasks": [name]}),
    ).to_bytes()


async def test_the_newest_publication_that_reaches_a_robot_stands_and_rollbacks_walk_back(predictors):
    old, new = await asyncio.gather(*(predictors.add(small(name), name) for name in ("old", "new")))
    names = {old.hash: "old", new.hash: "new", None: "-"}

    async def running(fingerprint=FINGERPRINT):
        assigned = [assign(await predictors.publications(), fingerprint, robot) for robot in ("canary", "other")]
        return [f"{names[each.acting]}/{names[each.shadow]}" for each in assigned]

    await predictors.publish(old, None, shadow=False)
    await predictors.publish(new, None, shadow=True)
    await asyncio.gather(*(predictors.publish(new, ["canary"], shadow=False) for _ in range(3)))
    assert await running() == ["new/-", "old/new"]
    assert await running("another policy") == ["-/-"] * 2
    await predictors.roll_back(None)
    assert await running() == ["old/new"] * 2
    await predictors.roll_back(1)
    assert await running() == ["-/new"] * 2
    with pytest.raises(Refusal, match="no publication 1 to"):
        await predictors.roll_back(1)


async def test_a_published_bundle_survives_a_crash_whole(predictors, redis_server):
    stored = await predictors.add(PREDICTOR.read_bytes(), "demo")
    await predictors.publish(stored, None, shadow=False)
    redis_server.kill()
    redis_server.start()
    again = await Coordinator.connect(redis_server.url)
    pieces = [piece async for piece in again.predictors.read(stored.hash)]
    assert b"".join(pieces) == PREDICTOR.read_bytes()
    assert max(map(len, pieces)) <= 256 * 1024
    assert assign(await again.predictors.publications(), FINGERPRINT, None).acting == stored.hash
    assert {redis_server.client.ttl(key) for key in redis_server.client.scan_iter()} == {-1}
    await again.close()
