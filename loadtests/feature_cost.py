"""What every command and route takes, at a usual size and at ten times that: `python loadtests/feature_cost.py`.

It prints one JSON line for each, in seconds. The peer of a command is Python importing httpx and typer, and that of a
route is /healthz. The sizes are 100 and 1,000 robots, and 8 and 80 episodes.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx

from baton_client.bundle import file_hash
from baton_service.demo import PREDICTOR
from baton_service.deploy.environment import free_port

_BATON = str(Path(sys.executable).with_name("baton"))
_READS = ["--help", "robots list", "robots show arm-1", "robots export", "robots audit", "ulap list"]
_WRITES = [
    *("robots add new", "robots set new priority=1", "robots pause fleet:", "robots resume fleet:"),
    *("robots rotate new", "robots revoke new", "robots remove new", "robots apply site.json"),
]
_ROUTES = [
    *(
        "/healthz",
        "/readyz",
        "/metrics",
        "/docs",
        "/v1/policies",
        "/v1/predictors/{hash}",
        "/admin/ui/",
        "/admin/metrics",
    ),
    *(f"/admin/v1/{path}" for path in ("robots", "robots/arm-1", "robots/arm-1/decisions", "robots/arm-1/schedule")),
    *(f"/admin/v1/{path}" for path in ("groups", "fleet", "fleet/schedule", "site", "audit", "predictors")),
]


class Timer:
    def __init__(self, folder: Path) -> None:
        self.folder, self.port, self.seconds = folder, str(free_port()), defaultdict[str, list[float]](list)
        self.url = f"http://127.0.0.1:{self.port}"
        self._environment = os.environ | {"BATON_URL": self.url, "BATON_DATA_DIR": "data", "BATON_ADMIN_TOKEN": "timer"}

    def time(self, name: str, work: Callable[[], object], repeat: int = 1) -> None:
        times = []
        for _ in range(repeat):
            started = time.perf_counter()
            work()
            times.append(time.perf_counter() - started)
        self.seconds[name].append(round(sorted(times)[repeat // 2], 4))

    def run(self, *command: str) -> None:
        subprocess.run(command, cwd=self.folder, env=self._environment, stdout=subprocess.DEVNULL, check=True)

    def command(self, line: str, repeat: int = 1, name: str = "") -> None:
        self.time(f"baton {name or line}", lambda: self.run(_BATON, *line.split()), repeat)

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        command = [_BATON, "serve", "--port", self.port]
        with subprocess.Popen(command, cwd=self.folder, env=self._environment, stdout=subprocess.PIPE) as service:
            assert service.stdout
            try:
                self.time("baton serve, until ready", service.stdout.readline)
                yield
            finally:
                service.terminate()
                self.time("baton serve, to stop", service.wait)


def _steering(timer: Timer, robots: int) -> None:
    site = {"groups": {"line": {}}, "robots": {f"arm-{number}": {"group": "line"} for number in range(robots)}}
    (timer.folder / "site.json").write_text(json.dumps(site))
    timer.time("python, with httpx and typer", lambda: timer.run(sys.executable, "-c", "import httpx, typer"), 5)
    for line in _WRITES:
        timer.command(line)
    timer.command(f"ulap publish {PREDICTOR}", name="ulap publish")
    for line in _READS:
        timer.command(line, 5)
    with httpx.Client(base_url=timer.url, headers={"Authorization": "Bearer timer"}, trust_env=False) as http:
        for route in _ROUTES:
            path = route.format(hash=file_hash(PREDICTOR))
            timer.time(f"GET {route}", lambda path=path: http.get(path).raise_for_status(), 9)  # type: ignore[misc]
    timer.command("ulap rollback")
    timer.command(f"ulap remove {file_hash(PREDICTOR)}", name="ulap remove")
    timer.command(f"capacity --simulate --gpus {robots // 100} --seconds 3", name="capacity --simulate")


def _learning(timer: Timer, episodes: int) -> None:
    recording = f"--task handle-press-v3 --episodes {episodes} --record takes-{episodes} --out study-{episodes}"
    timer.command(f"eval --url {timer.url} {recording}", name="eval --record")
    timer.command(f"ulap convert takes-{episodes} --out set-{episodes}", name="ulap convert")
    timer.command(f"ulap train set-{episodes} --epochs 2 --out {episodes}.ulap", name="ulap train --epochs 2")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        timer = Timer(Path(folder))
        timer.command("check demo")
        try:
            with timer.serving():
                for size in (1, 10):
                    _steering(timer, 100 * size)
                    _learning(timer, 8 * size)
            with timer.serving():
                pass
        finally:
            for name, seconds in timer.seconds.items():
                print(json.dumps({"feature": name, "seconds": seconds}))


if __name__ == "__main__":
    main()
