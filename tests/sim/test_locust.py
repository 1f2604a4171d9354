"""The load tests, as they are run: headless, against the real service."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from baton_service.deploy.environment import free_port

LOCUSTFILE = Path(__file__).parents[2] / "loadtests" / "locustfile.py"
GENTLE = "kinds: [{control_hz: 10, steps: 4, schedule: {local_fraction: 0.5}}]"


@pytest.fixture
def locust(service, admin, tmp_path):
    def run(fleet, *options):
        (tmp_path / "fleet.yaml").write_text(fleet)
        command = [sys.executable, "-m", "locust", "-f", LOCUSTFILE, "--headless", "-H", service.settings.url]
        variables, robots = (
            os.environ | {"BATON_ADMIN_TOKEN": service.settings.admin_token},
            admin.get("/fleet").json()["robots"],
        )
        code = subprocess.run(
            [*command, "--fleet", "fleet.yaml", *map(str, options)], cwd=tmp_path, env=variables, timeout=200
        )
        assert admin.get("/fleet").json()["robots"] == robots
        assert "data:image/png" in (tmp_path / "baton-load.html").read_text()
        result = json.loads((tmp_path / "baton-load.json").read_text())
        assert result["exit_code"] == code.returncode
        return result

    return run


def test_distributed_robots_on_both_routes_come_back_after_a_drop(locust):
    port = free_port()
    cluster = ["--processes", 2, "--master-bind-host", "127.0.0.1", "--master-bind-port", port, "--master-port", port]
    result = locust(GENTLE, "--scenario", "reconnect", "--transport", "both", "--robots", 5, "--seconds", 3, *cluster)
    (stage,) = result["stages"]
    assert (result["workers"], stage["robots"], stage["refused_robots"], stage["errors"]) == (2, 5, 0, {})
    assert stage["calls_per_s"] == pytest.approx(6.25, abs=2.5)
    assert stage["away_s"] > 0


@pytest.mark.slow
def test_robots_that_starve_fail_the_run_though_every_reply_is_quick(locust):
    result = locust(
        "kinds: [{predictor: false, schedule: {calls_per_minute: 30, burst: 1}}]", "--robots", 2, "--seconds", 4
    )
    assert result["exit_code"] == 1
    assert "starved" in result["faults"][0]


@pytest.mark.slow
def test_a_ramp_goes_on_until_robots_starve(locust):
    result = locust("kinds: [{control_hz: 80}]", "--scenario", "ramp", "--robots", 3, "--seconds", 2)
    first, *_, last = result["stages"]
    assert first["holds"]
    assert not last["holds"]
    assert first["robots"] <= result["robots_held"] < last["robots"]
