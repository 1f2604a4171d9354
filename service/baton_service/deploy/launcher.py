"""Runs the whole service on one machine. The calling process imports neither Ray nor torch."""

import contextlib
import json
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx

from baton_client.messages import PolicySpec
from baton_service.deploy.environment import ray_environment, serve_host
from baton_service.deploy.private_redis import find_redis
from baton_service.deploy.processes import end_session
from baton_service.errors import SetupError
from baton_service.settings import ServiceSettings
from baton_service.site_settings import READ_TOKEN_FILE, TOKEN_FILE

LOG_FILE, EVENTS_FILE = "service.log", "events.jsonl"
_ROUTING_TIMEOUT_S = 60
_STOP_TIMEOUT_S = 10


@dataclass(frozen=True)
class Service:
    settings: ServiceSettings
    node: subprocess.Popen[str]
    """Its pid is the session id of all the service's processes."""

    def admin(self) -> httpx.Client:
        """A client for /admin/v1, with the token."""
        headers = {"Authorization": f"Bearer {self.settings.admin_token}"}
        return httpx.Client(base_url=f"{self.settings.url}/admin/v1", headers=headers, trust_env=False)

    def policies(self) -> list[PolicySpec]:
        with self.admin() as admin:
            specs = admin.get(f"{self.settings.url}/v1/policies").raise_for_status().json()["policies"]
        return [PolicySpec.model_validate(spec) for spec in specs]

    def policy(self) -> PolicySpec:
        return self.policies()[0]


@contextlib.contextmanager
def launch(settings: ServiceSettings) -> Iterator[Service]:
    """Enters once the service answers. However the block ends, all of its processes end too."""
    data_dir = settings.data_dir.expanduser().resolve()
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        token = settings.admin_token or _stored_token(data_dir / TOKEN_FILE)
        read_token = settings.read_token or _stored_token(data_dir / READ_TOKEN_FILE)
    except OSError as error:
        raise SetupError(f"data_dir: cannot use {data_dir}: {error.strerror}") from error
    log_file = (settings.log_file or data_dir / EVENTS_FILE).expanduser().resolve()
    found = {"data_dir": data_dir, "admin_token": token, "read_token": read_token, "log_file": log_file}
    settings = settings.model_copy(update=found)
    try:
        for host in {str(settings.host), serve_host(settings)}:
            socket.create_server((host, settings.port)).close()
    except OSError as error:
        raise SetupError(
            f"cannot listen on {settings.host}:{settings.port}; pass another --host or --port ({error})"
        ) from error
    redis_binary = "" if settings.redis else find_redis()

    with (
        # Not under TMPDIR, which may be too long for the sockets that Ray makes inside.
        tempfile.TemporaryDirectory(prefix="baton", dir="/tmp", ignore_cleanup_errors=True) as runtime,
        (data_dir / LOG_FILE).open("a") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "baton_service.deploy.node", runtime, redis_binary],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=ray_environment(Path(runtime), settings),
            start_new_session=True,
        ) as node,
    ):
        assert node.stdin is not None
        assert node.stdout is not None
        try:
            print(settings.model_dump_json(), file=node.stdin, flush=True)
            status = node.stdout.readline()
            if failure := json.loads(status)["error"] if status else "the service ended while starting":
                raise SetupError(f"{failure}\nThe full log is {log.name}")
            _await_routes(settings)
            yield Service(settings, node)
        finally:
            try:
                with contextlib.suppress(subprocess.TimeoutExpired, BrokenPipeError):
                    node.stdin.close()
                    node.wait(_STOP_TIMEOUT_S)
            finally:
                end_session(node.pid)  # in case the node itself has died or hung


def _stored_token(path: Path) -> str:
    path.touch(mode=0o600)
    if not path.read_text().strip():
        path.write_text(secrets.token_urlsafe(32) + "\n")
    return path.read_text().strip()


def _await_routes(settings: ServiceSettings) -> None:
    """The proxy learns of replicas a moment after they are ready."""
    url, give_up_at = settings.url, time.monotonic() + _ROUTING_TIMEOUT_S
    paths = ["/readyz", "/admin/docs", *(f"/v1/policies/{policy.name}/docs" for policy in settings.other_policies)]
    with httpx.Client(base_url=url, trust_env=False) as http:
        while time.monotonic() < give_up_at:
            with contextlib.suppress(httpx.TransportError):
                if all(http.get(path).is_success for path in paths):
                    return
            time.sleep(0.1)
    raise SetupError(f"the replicas started, but {url} did not answer within {_ROUTING_TIMEOUT_S} s")
