"""The environment of a one-machine Ray: fast ingress, no outside contact, nothing shared with other instances."""

import os
import resource
import secrets
import shlex
import site
import socket
import sys
from pathlib import Path

from baton_service.settings import ServiceSettings

# Each change of replicas reloads HAProxy, and the old process drops its sockets after this long. It takes at most
# 2³¹ ms.
_HARD_STOP_S = 24 * 24 * 3600

# Without a `default` section, HAProxy makes one from /etc/resolv.conf and connects a socket to that resolver.
# The ring swallows the access log, which Serve would send to the machine's syslog port.
_HAPROXY_SECTIONS = """\
resolvers default
ring discarded
"""
_RELAY_SECTION = """\
listen relay
    mode tcp
    no log
    bind {host}:{port}
    server serve 127.0.0.1:{port}
"""
_USES_HAPROXY = sys.platform == "linux"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def serve_host(settings: ServiceSettings) -> str:
    """Where Serve listens. Replicas listen there too and HAProxy seeks them on 127.0.0.1, so it relays other hosts."""
    return "127.0.0.1" if _USES_HAPROXY and not settings.host.is_unspecified else str(settings.host)


def ray_environment(runtime: Path, settings: ServiceSettings) -> dict[str, str]:
    """Fills `runtime`, a private and short-named folder, and returns the variables for Ray's processes."""
    # Ray asks cloud metadata addresses which provider it is on, unless this file is in its home.
    (runtime / "ray_bootstrap_config.yaml").write_text("{}")
    inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    return {
        "XDG_CACHE_HOME": str(Path.home() / ".cache"),  # the user's models and compiled kernels
        # Or glibc gives each large frame's memory back at once, and faulting it in again costs more than the copies.
        "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
        "MALLOC_TRIM_THRESHOLD_": str(128 * 2**20),
        "PYTHONUSERBASE": site.getuserbase(),
        **inherited,
        "HOME": str(runtime),
        "RAY_TMPDIR": str(runtime),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray finds its address by routing towards a public DNS server
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or under `uv run`, each worker copies and installs the project
        "RAY_AUTH_MODE": "token",  # some of Ray's ports bind every interface
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_worker_niceness": "0",  # or replicas and HAProxy run at 15, and wait for whatever else wants the CPU
        "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
        "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # or a frozen one would keep its GPU for the whole drain
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "3",  # before a replica that is stopping asks robots to move
        # At the default of 5, Serve kills a proxy that takes 15 s to start, as one does on a loaded machine.
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
        "RAY_SERVE_LOG_TO_STDERR": "1",
        "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": str(free_port()),
        "RAY_COLOR_PREFIX": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        **(_haproxy(runtime, settings) if _USES_HAPROXY else {}),
    }


def _haproxy(runtime: Path, settings: ServiceSettings) -> dict[str, str]:
    sections, wrapper = runtime / "sections.cfg", runtime / "haproxy"
    relayed = serve_host(settings) != str(settings.host)
    sections.write_text(_HAPROXY_SECTIONS + relayed * _RELAY_SECTION.format(host=settings.host, port=settings.port))
    wrapper.write_text(
        f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -Pm baton_service.deploy.haproxy "$@" -f {sections}\n'
    )
    wrapper.chmod(0o700)
    _, open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    options = {
        "BINARY_PATH": wrapper,
        "LOG_TARGET": "ring@discarded",
        "HARD_STOP_AFTER_S": _HARD_STOP_S,
        "MAXCONN": min(65536, open_files // 3),  # it refuses to start without 2.5 descriptors for each
        "NBTHREAD": 1,
        "METRICS_ENABLED": 0,  # they cost a Python callback for each REST call
        "METRICS_PORT": free_port(),
        # Serve puts these in a folder named by the 56-character node id, and a socket's path holds 107.
        "CONFIG_FILE_LOC": runtime / "haproxy.cfg",
        "SOCKET_PATH": runtime / "a.sock",
        "EXPORTER_SOCKET_PATH": runtime / "e.sock",
        "SERVER_STATE_BASE": runtime,
        "SERVER_STATE_FILE": runtime / "state",
    }
    return {"RAY_SERVE_ENABLE_HA_PROXY": "1"} | {f"RAY_SERVE_HAPROXY_{k}": str(v) for k, v in options.items()}
