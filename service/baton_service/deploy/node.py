"""The process that holds Redis and Ray for the launcher, which starts it in a session and environment of their own.

It reads one line of settings from standard input, answers with one JSON line on standard output, and ends its
whole session when standard input closes. So nothing is left behind even if the launcher is killed.
"""

import contextlib
import ctypes
import json
import os
import shutil
import sys
import threading
import traceback
from pathlib import Path

import ray
from ray import serve

from baton_service.deploy.applications import deploy
from baton_service.deploy.environment import serve_host
from baton_service.deploy.private_redis import keep_redis
from baton_service.deploy.processes import allow_many_sockets, end_session
from baton_service.errors import SetupError
from baton_service.settings import ServiceSettings

_OBJECT_STORE_BYTES = 80 * 2**20  # Ray's least: no observation goes through it
_PR_SET_CHILD_SUBREAPER = 36


def main(runtime: Path, redis_binary: Path) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # a container's init may never collect orphans
        allow_many_sockets()
    with open(os.dup(1), "w") as status:
        os.dup2(2, 1)  # everyone else's output belongs in the log
        settings = ServiceSettings.model_validate_json(sys.stdin.readline())
        watch = threading.Thread(target=_end_with_the_launcher, args=[runtime])
        watch.start()
        error = None
        try:
            _start(settings, runtime, redis_binary)
        except SetupError as failure:
            error = str(failure)
        except Exception as failure:
            traceback.print_exc()
            error = "the service did not start: " + str(failure).strip().rpartition("\n")[2]
        print(json.dumps({"error": error}), file=status)
    watch.join()


def _start(settings: ServiceSettings, runtime: Path, redis_binary: Path) -> None:
    if settings.redis is None:
        url = keep_redis(redis_binary, settings.data_dir / "redis", runtime / "redis.sock")
        settings = settings.model_copy(update={"redis": url, "redis_password": None})
    ray.init(
        address="local",
        include_dashboard=False,
        num_cpus=0,  # or Ray starts an idle worker for each core
        object_store_memory=_OBJECT_STORE_BYTES,
    )
    serve.start(http_options={"host": serve_host(settings), "port": settings.port})
    deploy(settings)


def _end_with_the_launcher(runtime: Path) -> None:
    sys.stdin.read()
    end_session(os.getsid(0))
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    shutil.rmtree(runtime, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
