import pytest

from baton_fleet.coordinator import Coordinator


@pytest.fixture
async def connect(redis_server):
    opened = []

    async def another():
        opened.append(await Coordinator.connect(redis_server.url))
        return opened[-1]

    yield another
    for coordinator in opened:
        await coordinator.close()


@pytest.fixture
async def coordinator(connect):
    return await connect()
