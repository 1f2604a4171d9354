import pytest

from tests.client.mock import Server


@pytest.fixture
def server():
    running = Server()
    yield running
    running.listener.shutdown()
