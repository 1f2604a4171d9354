import functools
import itertools
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

if not shutil.which("nvidia-smi"):  # before anything imports Triton
    os.environ["TRITON_INTERPRET"] = "1"

_robot_numbers = itertools.count()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def private_robot_cache(monkeypatch, tmp_path_factory):
    """Predictors that robots fetch stay out of the user's cache."""
    monkeypatch.setattr(
        "baton_client.predictor.cache_folder", functools.cache(lambda: tmp_path_factory.mktemp("cache"))
    )


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def small_pi():
    from tests.checkpoints import shrunk_pi

    with shrunk_pi():
        yield


# Redis, Ray and the simulator are imported where they are used, so that the engine's tests run without them.
class RedisServer:
    def __init__(self, folder):
        self.folder = folder
        self.start()

    def start(self):
        import redis

        from baton_service.deploy.private_redis import find_redis, start_redis

        self.process, self.url = start_redis(find_redis(), self.folder / "data", self.folder / "redis.sock")
        self.client = redis.Redis.from_url(self.url, decode_responses=True)
        self.client.config_set("appendfsync", "always")  # or each admin write waits for the next second

    def kill(self):
        self.client.close()
        self.process.kill()
        self.process.wait()


@pytest.fixture
def redis_server():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        server = RedisServer(Path(folder))
        yield server
        server.kill()


@pytest.fixture(scope="session")
def service():
    """The demo policy as `baton serve demo` runs it (Ray Serve, HAProxy, Redis, compiled), with both bridges."""
    import psutil
    import redis

    from baton_service.demo import policy_settings
    from baton_service.deploy.environment import free_port
    from baton_sim.demo import scratch_service

    bridges = {"groot": {"port": free_port()}, "lerobot": {"port": free_port(), "semantics": "demo-v1", "seed": 7}}
    parts = {"arm": 3, "hand": 1}
    with scratch_service(policy_settings("demo", state_parts=parts, action_parts=parts), bridges=bridges) as running:
        with redis.Redis(unix_socket_path=psutil.Process(running.node.pid).environ()["HOME"] + "/redis.sock") as client:
            client.config_set("appendfsync", "always")  # as above
        yield running


@pytest.fixture
def admin(service):
    with service.admin() as client:
        yield client


@pytest.fixture
def enrol(admin):
    """Adds a robot with the given schedule, and returns its id and key."""

    def add(**schedule):
        robot = {"id": f"robot-{next(_robot_numbers)}", "schedule": schedule}
        reply = admin.post("/robots", json=robot).raise_for_status().json()
        return reply["id"], reply["key"]

    return add
