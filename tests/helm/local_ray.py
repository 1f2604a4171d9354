"""A Ray on loopback that takes `serveConfigV2` as KubeRay would give it. As a program, it is that Ray's driver."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from baton_service.demo import policy_settings
from baton_service.deploy.environment import free_port, ray_environment
from baton_service.deploy.processes import allow_many_sockets, end_session, session_processes
from baton_service.settings import ServiceSettings


class LocalRay:
    """Only the addresses that it listens on differ from a cluster's."""

    def __init__(self, driver, port, folder):
        self._driver, self.port, self.url, self.folder = driver, port, f"http://127.0.0.1:{port}", folder
        headers = {"Authorization": "Bearer admin"}
        self.admin = httpx.Client(base_url=f"{self.url}/admin/v1", headers=headers, trust_env=False, timeout=30)

    def apply(self, config):
        config["http_options"] = {"host": "127.0.0.1", "port": self.port}
        for application in config["applications"]:
            if application["name"].startswith("bridge-"):
                application["args"]["settings"]["host"] = "127.0.0.1"
                application["args"]["settings"].pop("zenoh_config", None)
        print(json.dumps(config), file=self._driver.stdin, flush=True)

    def replicas(self):
        with contextlib.suppress(httpx.HTTPError):
            return self.admin.get("/fleet").raise_for_status().json()["replicas"]
        return []

    def processes(self, named):
        return [process for process in session_processes(self._driver.pid) if named in "".join(process.cmdline()[:1])]


@contextlib.contextmanager
def local_ray(redis_url, folder):
    port = free_port()
    pod = {"host": "0.0.0.0", "port": port, "redis": redis_url, "log_file": folder / "events"}
    pod |= {"admin_token": "admin", "read_token": "reader", "lerobot_key": "cell-key"}
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as runtime,
        (folder / "log").open("w") as log,
    ):
        environment = ray_environment(Path(runtime), ServiceSettings(policy=policy_settings("demo"), port=port))
        environment |= {f"BATON_{name.upper()}": str(value) for name, value in pod.items()}
        options = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "text": True, "start_new_session": True}
        with subprocess.Popen([sys.executable, "-P", __file__], env=environment, **options) as driver:
            try:
                with (ray := LocalRay(driver, port, folder)).admin:
                    yield ray
            finally:
                end_session(driver.pid)


def drive():
    import ray
    from ray import serve
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    allow_many_sockets()
    pods = {"baton-services": 1, "baton-workers-cpu": 2}  # so that an update has no spare worker
    ray.init(address="local", include_dashboard=False, num_cpus=0, object_store_memory=80 * 2**20, resources=pods)
    serve.start(http_options={"host": "127.0.0.1", "port": int(os.environ["BATON_PORT"])})
    for line in sys.stdin:
        _get_global_client().deploy_apps(ServeDeploySchema.model_validate_json(line))
    end_session(os.getsid(0))


if __name__ == "__main__":
    drive()
