"""A site from one baton.yaml, on real Ray: pins, killed processes and autoscaling."""

import contextlib
import itertools
import json
import signal
import subprocess
import threading
import time

import httpx
import numpy as np
import psutil
import pytest
from typer.testing import CliRunner

from baton_cli.main import app
from baton_client import Refusal, Robot
from baton_service.config import read_config
from baton_service.deploy.environment import free_port
from tests.cli.test_serve import BATON, admin, alive
from tests.samples import PROMPT, eventually, observation, plain_client

QUICK = "checkpoint: demo, compile: false, device: cpu, max_batch: 4"


@contextlib.contextmanager
def site(folder, port, text):
    (folder / "baton.yaml").write_text(f"port: {port}\ndata_dir: data\n{text}")
    with subprocess.Popen([BATON, "serve", "--config", folder / "baton.yaml"], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline().startswith(b"Serving")
            with admin(url := f"http://127.0.0.1:{port}", folder / "data") as operator:
                yield process, url, operator
        finally:
            process.terminate()


def children(process, named):
    def title(child):
        with contextlib.suppress(psutil.NoSuchProcess):
            return "".join(child.cmdline()[:1])
        return ""

    return [child for child in psutil.Process(process.pid).children(recursive=True) if named in title(child)]


@contextlib.contextmanager
def repeating(*works):
    """Runs each over and over, on a thread of its own, and then raises what any raised."""
    stop, errors = threading.Event(), []

    def repeat(work):
        try:
            while not stop.wait(0.05):
                work()
        except Exception as error:
            errors.append(error)

    for thread in (threads := [threading.Thread(target=repeat, args=[work]) for work in works]):
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert not errors


@pytest.mark.slow
def test_pins_move_robots_between_episodes_and_no_sigkill_loses_a_write_or_mixes_up_actions(tmp_path):
    port, written, numbers, answered = free_port(), [], itertools.count(), [0, 0]
    policies = f"policies:\n  pick: {{{QUICK}}}\n  pick-2: {{{QUICK}, guidance: 0}}\n"
    with contextlib.ExitStack() as stack:
        process, url, operator = stack.enter_context(site(tmp_path, port, policies))
        key = operator.post("/robots", json={"id": "arm"}).json()["key"]
        assert operator.patch("/robots/arm/schedule", json={"policy": "pick-3"}).status_code == 422
        with Robot(url, key, stepped=True, timeout_s=30) as robot:
            for pin, before, after in (("pick-2", "pick", "pick-2"), (None, "pick-2", "pick")):
                with robot.episode(PROMPT):
                    operator.patch("/robots/arm/schedule", json={"policy": pin})
                    eventually(lambda pin=pin: robot.schedule.policy == pin)
                    assert (robot.act(observation()).shape, robot.policy.name) == ((4,), before)
                with robot.episode(PROMPT):
                    assert (robot.act(observation()).shape, robot.policy.name) == ((4,), after)
                with (
                    pytest.raises(RuntimeError, match="pinned") if pin else contextlib.nullcontext(),
                    plain_client(url, key),
                ):
                    pass

        def caller(index):
            robot = stack.enter_context(Robot(url, stepped=True, timeout_s=5))
            own = robot.infer(observation(index), PROMPT, seed=index)

            def call():
                with contextlib.suppress(Refusal):
                    assert np.allclose(robot.infer(observation(index), PROMPT, seed=index), own, atol=1e-4)
                    answered[index] += 1

            return call

        def write():
            with contextlib.suppress(httpx.TransportError):
                if (reply := operator.post("/robots", json={"id": f"late-{next(numbers)}"})).is_success:
                    written.append(reply.json()["id"])

        def recovers():
            before = [*answered, len(written)]
            eventually(
                lambda: all(now > then + 1 for now, then in zip([*answered, len(written)], before, strict=True)), 90
            )

        with repeating(caller(0), caller(1), write):
            for victim in ("redis-server", "policy-pick:"):
                recovers()
                (killed,) = children(process, victim)
                killed.kill()
            recovers()
            everything = [process, *psutil.Process(process.pid).children(recursive=True)]
            for own in everything:
                with contextlib.suppress(psutil.NoSuchProcess):
                    own.send_signal(signal.SIGKILL)
        eventually(lambda: not any(map(alive, everything[1:])))
    assert set(written) <= stored_ids(tmp_path / "data")


def stored_ids(data_dir):
    import redis

    from baton_service.deploy.private_redis import find_redis, start_redis

    server, url = start_redis(find_redis(), data_dir / "redis", data_dir / "r.sock")
    with server, redis.Redis.from_url(url, decode_responses=True) as client:
        ids = set(client.zrange("baton:robots", 0, -1))
        server.terminate()
    return ids


@pytest.mark.slow
def test_load_adds_a_replica_robots_spread_to_it_and_a_frozen_one_is_replaced(tmp_path):
    text = f"scale_up_after_s: 2\nscale_down_after_s: 10\npolicies:\n  pick: {{{QUICK}, max_replicas: 2}}\n"
    with site(tmp_path, free_port(), text) as (process, url, operator), contextlib.ExitStack() as stack:

        def replicas():
            return {
                load["id"]: load["sockets"]
                for load in operator.get("/fleet").json()["replicas"]
                if not load["draining"]
            }

        robots = [stack.enter_context(Robot(url, stepped=True, timeout_s=30)) for _ in range(12)]
        time.sleep(10)
        assert len(replicas()) == 1  # sockets are no load
        with repeating(*(lambda robot=robot: robot.infer(observation(), PROMPT) for robot in robots)):
            eventually(lambda: len(replicas()) == 2 and min(replicas().values()) >= 4, 120)
        eventually(lambda: list(replicas().values()) == [12], 120)
        eventually(lambda: len(children(process, "policy-pick:")) == 1, 60)
        (frozen,), before = children(process, "policy-pick:"), replicas()
        frozen.suspend()
        eventually(lambda: list(replicas().values()) == [12] and replicas() != before and not alive(frozen), 180)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("policies:\n  a: {checkpoint: demo, guidence: 1}", "policies.a.guidence: there is no such field"),
        ("prot: 1\npolicies:\n  a: {checkpoint: demo}", "prot: there is no such field"),
        ("policies:\n  a: {checkpoint: demo}\n  a: {checkpoint: x}", 'duplicate key "a"'),
        (
            "policies:\n  a: {checkpoint: demo, replicas: 3, max_replicas: 2}",
            "max_replicas: expected at least 3, got 2",
        ),
        (
            "policies:\n  a: {checkpoint: demo, mapping: {camras: {}}}",
            "policies.a.mapping.camras: there is no such field",
        ),
        ("policies:\n  a: {checkpoint: demo}\nbridges: {grot: }", "bridges.grot: there is no such field"),
        ("policies:\n  a: {checkpoint: demo}\nbridges: {groot: {policy: b}}", "bridges.groot.policy: expected one of"),
        ("policies:\n  a: {control_hz: 30}", "policies.a: expected a checkpoint or an upstream, got neither"),
        ("policies: [demo]", "policies: expected a map"),
        ("", "expected a map of settings, got nothing"),
    ],
)
def test_a_mistake_in_baton_yaml_is_named(tmp_path, text, error):
    (path := tmp_path / "baton.yaml").write_text(text)
    assert error in CliRunner().invoke(app, ["serve", "--config", str(path)]).output


def test_baton_yaml_as_people_write_it(tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_BRIDGES__LEROBOT__KEY", "btn_key")
    bridges = "bridges:\n  groot:\n  lerobot: {semantics: v1, zenoh_config: zenoh.json5}"
    (path := tmp_path / "baton.yaml").write_text(f"policies:\n  a: {{checkpoint: demo, device: CPU}}\n{bridges}")
    settings = read_config(path)
    assert (settings.policy.device, settings.bridges.groot.port, settings.shared_key) == ("cpu", 5555, "btn_key")
    assert settings.bridges.lerobot.zenoh_config == tmp_path / "zenoh.json5"


def test_baton_yaml_sets_executed_steps(tmp_path):
    (path := tmp_path / "baton.yaml").write_text("policies:\n  a: {checkpoint: demo, executed_steps: 3}")
    assert read_config(path).policy.get_executed_steps(8, 16) == 3


def test_upstream_checkpoint_is_relative_to_baton_yaml(tmp_path):
    (tmp_path / "pi05").mkdir()
    upstream = {"url": "ws://127.0.0.1:1", "model": "pi05", "checkpoint": "pi05", "cameras": {"top": [64, 64]}}
    upstream |= {"state_dim": 4, "action_dim": 4, "horizon": 16}
    (path := tmp_path / "baton.yaml").write_text(json.dumps({"policies": {"a": {"upstream": upstream}}}))
    assert read_config(path).policy.upstream.checkpoint == str(tmp_path / "pi05")


@pytest.fixture
def baton(service):
    def run(*arguments):
        environment = {"BATON_URL": service.settings.url, "BATON_DATA_DIR": str(service.settings.data_dir)}
        result = CliRunner().invoke(app, list(map(str, arguments)), env=environment, catch_exceptions=False)
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return run


def test_an_operator_runs_a_line_from_the_shell(baton, service, tmp_path):
    baton("robots", "add", "group:cell", "local_fraction=0.5")
    key = baton(
        "robots", "add", "007", "priority=3", "calls_per_minute=null", "--group", "cell", "--label", "Bay: 3"
    ).strip()
    with Robot(service.settings.url, key) as robot:
        assert (robot.schedule.local_fraction, robot.schedule.priority) == (0.5, 3)
    assert "0.5  (set by the group)" in baton("robots", "show", "007")
    baton("robots", "pause", "group:cell")
    assert "still paused" in baton("robots", "resume", "007")
    assert baton("robots", "list", "--group", "cell").splitlines()[1].split()[:3] == ["007", "cell", "paused"]
    (path := tmp_path / "site.yaml").write_text(baton("robots", "export"), "utf-16")
    baton("robots", "set", "007", "burst=2", "--inherit", "priority", "--group", "", "--label", "")
    assert baton("robots", "apply", path, "--json") == {"keys": {}, "changed": ["robot 007"], "removed": []}
    assert baton("robots", "show", "007", "--json")["schedule"]["priority"] == 3
    assert baton("robots", "show", "007", "--json")["label"] == "Bay: 3"
    assert "change robot 007" in baton("robots", "audit").splitlines()[-2]
    assert "no robot named" in baton("robots", "remove", "008")


def test_capacity_runs_real_robots_and_removes_them_or_simulates_many_gpus(baton, admin):
    robots = admin.get("/fleet").json()["robots"]
    (trial,) = baton("capacity", "--most", 4, "--seconds", 2, "--control-hz", 10, "--steps", 4, "--force", "--json")[
        "trials"
    ]
    assert (trial["holds"], trial["calls_per_s"]) == (True, pytest.approx(10, abs=2))
    assert admin.get("/fleet").json()["robots"] == robots
    assert baton("capacity", "--simulate", "--gpus", 100, "--seconds", 2, "--json")["robots"] > 100
