"""What each way in and out of the real service costs: `python loadtests/ingress_cost.py`. Linux only.

A keyed robot with a budget calls in a closed loop, with three cameras. The figure is the CPU time of HAProxy, Redis,
the bridge and the replica, less the engine's thread, for each call. The peers are the native socket with the same
frames, and a bare WebSocket server that only unpacks the message and packs a reply, as openpi's does.
"""

import contextlib
import io
import json
import multiprocessing
import shutil
import socket
import statistics
import tempfile
import timeit
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import typer
from PIL import Image
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import ServerConnection, serve

import interfaces
from baton_client.wire import pack, unpack
from baton_service.demo import POLICY, policy_settings
from baton_service.deploy.environment import free_port
from baton_service.deploy.processes import session_processes
from baton_service.settings import PolicySettings
from baton_sim.demo import scratch_service

_CAMERAS = ("scene", "wrist", "side")
_PARTS = {"haproxy": "haproxy", "redis": "redis-server", "bridge": "BridgeReplica", "replica": "PolicyReplica"}
_CASES = {"64x64 raw": (64, 64, False), "720p JPEG": (720, 1280, True), "720p raw": (720, 1280, False)}


def main(calls: int = 40, rounds: int = 2) -> None:
    ports = {"groot": free_port(), "lerobot": free_port()}
    sizes = dict.fromkeys(_CAMERAS, (64, 64))
    bridges = {
        "groot": {"port": ports["groot"]},
        "lerobot": {"port": ports["lerobot"], "semantics": "v1", "cameras": sizes},
    }
    with _bare_server() as (bare, bare_url), tempfile.TemporaryDirectory() as folder:
        upstream = {"url": bare_url, "model": "bare", "cameras": sizes, "state_dim": 4, "action_dim": 4, "horizon": 16}
        others = [PolicySettings.model_validate({"name": "far", "upstream": upstream})]
        with scratch_service(_three_cameras(Path(folder)), bridges=bridges, other_policies=others) as service:
            with service.admin() as admin:
                key = admin.post("/robots", json={"id": "arm", "schedule": {"calls_per_minute": 1e6}}).json()["key"]
            url, running = service.settings.url, session_processes(service.node.pid)
            parts = {part: [p for p in running if word in "".join(p.cmdline()[:1])] for part, word in _PARTS.items()}

            # The engine's thread is the replica's busiest.
            warm_up = _spent(parts, interfaces.socket(url, key, _frames(64, 64)), 200)[0]["replica"]
            engine = max(warm_up, key=warm_up.__getitem__)
            for case, (height, width, jpeg) in _CASES.items():
                raw = _frames(height, width)
                sent = {camera: _jpeg(frame) for camera, frame in raw.items()} if jpeg else raw
                routes = _routes(url, bare_url, ports, key, raw, sent)
                spent: dict[str, dict[str, float]] = {route: defaultdict(float) for route in routes}
                for _ in range(rounds):
                    for route, caller in routes.items():
                        used = {part: held for part, held in parts.items() if part != "bridge" or part in route}
                        watched = {"bare": [bare]} if route == "bare" else used
                        threads, wall_ms = _spent(watched, caller(), calls * (1 if height > 64 else 3))
                        for part, clocks in threads.items():
                            spent[route][part] += sum(ms for thread, ms in clocks.items() if thread != engine) / rounds
                        spent[route]["round_trip"] += wall_ms / rounds
                _show(case, len(pack(sent)), spent)


def _routes(
    url: str, bare_url: str, ports: dict[str, int], key: str, raw: dict[str, Any], sent: dict[str, Any]
) -> dict[str, Callable[[], Any]]:
    act, is_raw = f"{url}/v1/policies/demo/act", sent is raw
    routes: dict[str, Callable[[], Any]] = {
        "bare": lambda: interfaces.socket(bare_url, key, sent),
        "native socket": lambda: interfaces.socket(url, key, sent, native=True),
        "openpi socket": lambda: interfaces.socket(url, key, sent),
        "REST msgpack": lambda: interfaces.rest(act, key, sent),
        "LeRobot bridge": lambda: interfaces.lerobot(ports["lerobot"], "demo", raw, "raw" if is_raw else "jpeg"),
        "upstream": lambda: interfaces.socket(f"{url}/v1/policies/far/stream", key, sent),
    }
    if is_raw:
        return routes | {"GR00T bridge": lambda: interfaces.groot(ports["groot"], key, raw)}
    return routes | {"REST JSON": lambda: interfaces.rest(act, key, sent, as_json=True)}


def _show(case: str, size: int, spent: dict[str, dict[str, float]]) -> None:
    cpu_ms = {route: sum(ms.values()) - ms["round_trip"] for route, ms in spent.items()}
    for route, ms in spent.items():
        ratios = {"to_native": cpu_ms[route] / cpu_ms["native socket"], "to_bare": cpu_ms[route] / cpu_ms["bare"]}
        row = {"kB": size / 1000, **ms, "cpu_ms": cpu_ms[route], **ratios}
        print(json.dumps({"images": case, "route": route} | {name: round(value, 2) for name, value in row.items()}))


def _three_cameras(folder: Path) -> PolicySettings:
    """The demo policy with a camera that it never saw. It takes one step, since its own time is not counted."""
    shutil.copytree(POLICY, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["input_features"]["observation.images.side"] = config["input_features"]["observation.images.scene"]
    (folder / "config.json").write_text(json.dumps(config))
    demo = policy_settings("demo", threads=1, compile=False, max_batch=2, steps=1, guidance=0)
    return demo.model_copy(update={"checkpoint": str(folder), "control_hz": 10})


def _frames(height: int, width: int) -> dict[str, Any]:
    coarse = np.random.default_rng(0).integers(0, 256, (len(_CAMERAS), height // 16, width // 16, 3), np.uint8)
    return {c: np.asarray(Image.fromarray(x).resize((width, height))) for c, x in zip(_CAMERAS, coarse, strict=True)}


def _jpeg(frame: Any) -> bytes:
    Image.fromarray(frame).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def _spent(
    parts: dict[str, list[psutil.Process]], caller: Any, calls: int
) -> tuple[dict[str, dict[int, float]], float]:
    """CPU time for each call, by part and thread id, and the median round trip."""
    with caller as call:
        call()
        before = {part: _clocks(processes) for part, processes in parts.items()}
        wall_ms = 1000 * statistics.median(timeit.repeat(call, number=1, repeat=calls))
        after = {part: _clocks(processes) for part, processes in parts.items()}
    return {
        p: {thread: (ms - before[p].get(thread, 0)) / calls for thread, ms in after[p].items()} for p in parts
    }, wall_ms


def _clocks(processes: list[psutil.Process]) -> dict[int, float]:
    """Threads that have ended are counted under id 0."""
    clocks = {
        thread.id: (thread.user_time + thread.system_time) * 1000
        for process in processes
        for thread in process.threads()
    }
    return {**clocks, 0: sum(sum(process.cpu_times()[:2]) for process in processes) * 1000 - sum(clocks.values())}


def _reply(robot: ServerConnection) -> None:
    robot.send(pack({}))
    with contextlib.suppress(ConnectionClosed):
        while True:
            unpack(robot.recv(decode=False))
            robot.send(pack({"actions": np.zeros((16, 4), np.float32)}))


@contextlib.contextmanager
def _bare_server() -> Iterator[tuple[psutil.Process, str]]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.get_context("fork").Process(
            target=lambda: serve(_reply, sock=listener, compression=None, max_size=None).serve_forever()
        )
        process.start()
        try:
            yield psutil.Process(process.pid), f"ws://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()


if __name__ == "__main__":
    typer.run(main)
