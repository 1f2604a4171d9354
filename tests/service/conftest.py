import pytest


@pytest.fixture
def http(service):
    import httpx  # the engine's tests run without it

    with httpx.Client(base_url=service.settings.url, trust_env=False, timeout=30) as client:
        yield client


@pytest.fixture
def client(service):
    from tests.samples import plain_client

    with plain_client(service.settings.url) as connected:
        yield connected


@pytest.fixture
def gate():
    from tests.network import Gate

    held = Gate()
    yield held
    held.open.set()


@pytest.fixture
def replica(gate, redis_server):
    from tests.network import DEMO, Replica

    with Replica(gate.engine, DEMO, redis_server.url) as running:
        yield running
