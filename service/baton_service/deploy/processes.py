"""A service's processes and their limits. They share a POSIX session, which survives the loss of any parent."""

import contextlib
import os
import resource
import time

import psutil

_GRACE_S = 2.0


def allow_many_sockets() -> None:
    """Each robot's takes a descriptor, and the usual soft limit is 1,024. Children inherit it."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def session_processes(session: int) -> list[psutil.Process]:
    """The live members of a session, less this process."""
    members = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if pid != os.getpid() and os.getsid(pid) == session:
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE:
                    members.append(process)
    return members


def end_session(session: int) -> None:
    """Asks first, so that Redis can flush its log. Goes on until none is left, since Ray restarts what dies."""
    kill_at, asked = time.monotonic() + _GRACE_S, set()
    while members := session_processes(session):
        for process in members:
            with contextlib.suppress(psutil.NoSuchProcess):
                if time.monotonic() > kill_at:
                    process.kill()
                elif process.pid not in asked:
                    asked.add(process.pid)
                    process.terminate()
        time.sleep(0.05)
