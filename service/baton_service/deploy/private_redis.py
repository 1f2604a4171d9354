"""The Redis server that Baton starts when it is given none."""

import asyncio
import contextlib
import fcntl
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import rattler
import redis

from baton_fleet.database import DURABLE_SINCE
from baton_service import CACHE_DIR
from baton_service.errors import SetupError

_START_TIMEOUT_S = 120  # it reads its whole log first
_RESTART_S = 1.0


def find_redis() -> Path:
    """`redis-server` from PATH if it is new enough, or else conda-forge's, installed once into the user's cache."""
    if found := shutil.which("redis-server"):
        banner = subprocess.run([found, "--version"], capture_output=True, text=True, check=False).stdout
        if (version := re.search(r"v=(\d+)\.(\d+)", banner)) and tuple(map(int, version.groups())) >= DURABLE_SINCE:
            return Path(found)
    prefix = CACHE_DIR / "redis"
    prefix.mkdir(parents=True, exist_ok=True)
    with (prefix / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "installed").exists():
            try:
                asyncio.run(_install(prefix))
            except Exception as error:  # rattler's errors share no base class
                raise SetupError(
                    f"cannot install Redis from conda-forge ({error}); put redis-server 7.2 or newer on PATH, "
                    "or pass --redis URL"
                ) from error
            (prefix / "installed").touch()
    return prefix / "bin" / "redis-server"


def keep_redis(binary: Path, folder: Path, socket: Path) -> str:
    """Starts it, and again whenever it ends, for as long as this process lives. Returns its URL."""

    def restart(server: subprocess.Popen[bytes]) -> None:
        while True:
            status = server.wait()
            time.sleep(_RESTART_S)  # by then this process has gone too, if the whole service is being stopped
            print(f"Redis ended with status {status}. Starting it again.", file=sys.stderr, flush=True)
            with contextlib.suppress(SetupError, OSError):
                server, _ = start_redis(binary, folder, socket)

    first, url = start_redis(binary, folder, socket)
    threading.Thread(target=restart, args=[first], daemon=True).start()
    return url


def start_redis(binary: Path, folder: Path, socket: Path) -> tuple[subprocess.Popen[bytes], str]:
    """Returns the running server and its URL. It opens no port, so keep `socket` in a private folder."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"another Baton is using {folder.parent}; stop it, or pass another --data-dir") from None
        options = {
            "port": 0,
            "unixsocket": socket,
            "dir": folder,
            "appendonly": "yes",
            "appendfsync": "everysec",
            "save": "",
        }
        arguments = [str(part) for name, value in options.items() for part in (f"--{name}", value)]
        server = subprocess.Popen([binary, *arguments], stdin=subprocess.DEVNULL, pass_fds=[lock.fileno()])

    url, give_up_at = f"unix://{socket}", time.monotonic() + _START_TIMEOUT_S
    with redis.Redis.from_url(url) as client:
        while server.poll() is None and time.monotonic() < give_up_at:
            try:
                client.ping()
                return server, url
            except redis.ConnectionError:
                time.sleep(0.02)
    server.kill()
    raise SetupError(f"Redis did not start on the data in {folder}")


async def _install(prefix: Path) -> None:
    spec = "redis-server >={}.{}".format(*DURABLE_SINCE)
    records = await rattler.solve(["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)
