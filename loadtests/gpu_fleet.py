"""The fleet stage of `gpu.py`: `baton capacity` against `baton serve`, each run as a user would run it."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from baton_client import PolicySpec
from baton_service.deploy.environment import free_port
from baton_service.deploy.launcher import LOG_FILE

_BATON = [sys.executable, "-c", "from baton_cli.main import app; app()"]
# A site's own BATON_ variables would point the benchmark at its Redis, or open its ports.
_ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.upper().startswith("BATON_")}
_ENVIRONMENT["BATON_ADMIN_TOKEN"] = secrets.token_hex(16)
_POLL_INTERVAL_S = 0.2


@dataclass(frozen=True)
class ServeProcess:
    process: subprocess.Popen[str]
    port: int
    data_directory: Path

    @property
    def socket_url(self) -> str:
        return f"ws://127.0.0.1:{self.port}"

    def wait_until_ready(self) -> None:
        """Block until `baton serve` prints its address."""
        assert self.process.stdout is not None
        if not self.process.stdout.readline():
            log_tail = "".join(path.read_text()[-8000:] for path in self.data_directory.glob(LOG_FILE))
            raise RuntimeError(f"baton serve exited with status {self.process.wait()}.\n{log_tail}")

    def get_policy(self) -> PolicySpec:
        return PolicySpec.model_validate(self._get_json("/v1/policies")["policies"][0])

    def measure_capacity(self, local_fraction: float, seconds: float) -> dict[str, Any]:
        """Return the output of `baton capacity --json` for robots at 30 Hz that execute 8 steps of each chunk."""
        while any(replica["sockets"] for replica in self._get_json("/admin/v1/fleet")["replicas"]):
            time.sleep(_POLL_INTERVAL_S)  # a replica publishes its socket count periodically
        options = [f"--url={self.socket_url}", f"--local-fraction={local_fraction}", f"--seconds={seconds}"]
        command = [*_BATON, "capacity", "--json", "--control-hz=30", "--steps=8", *options]
        return dict(json.loads(subprocess.check_output(command, env=_ENVIRONMENT)))

    def _get_json(self, path: str) -> Any:
        headers = {"Authorization": f"Bearer {_ENVIRONMENT['BATON_ADMIN_TOKEN']}"}
        response = httpx.get(f"http://127.0.0.1:{self.port}{path}", headers=headers, trust_env=False)
        return response.raise_for_status().json()


@contextlib.contextmanager
def start_service(checkpoint: str, *options: str) -> Iterator[ServeProcess]:
    """Start `baton serve` on loopback with a private Redis. Does not wait for it, so that several load at once."""
    port = free_port()
    with tempfile.TemporaryDirectory() as data_directory:
        command = [*_BATON, "serve", checkpoint, f"--port={port}", f"--data-dir={data_directory}", *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=_ENVIRONMENT) as process:
            try:
                yield ServeProcess(process, port, Path(data_directory))
            finally:
                process.terminate()
