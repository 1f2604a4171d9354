"""`baton serve` as an operator runs it."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest

from baton_client import Robot
from baton_service.demo import POLICY
from baton_service.deploy.environment import free_port
from baton_service.deploy.private_redis import find_redis
from tests.samples import PROMPT, eventually, observation, plain_client

BATON = str(Path(sys.executable).with_name("baton"))


@contextlib.contextmanager
def serving(data_dir, port, *options, wrapper=()):
    command = [*wrapper, BATON, "serve", "demo", "--no-compile", "--device", "cpu", "--port", str(port)]
    with subprocess.Popen([*command, "--data-dir", data_dir, *options], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, re.match(r"Serving 'demo' at (\S+)\. ", process.stdout.readline())[1]
        finally:
            for own in psutil.Process(process.pid).children() if wrapper else [process]:
                own.terminate()


def admin(url, data_dir):
    token = (data_dir / "admin-token").read_text().strip()
    return httpx.Client(base_url=f"{url}/admin/v1", headers={"Authorization": f"Bearer {token}"}, trust_env=False)


STOPS = [(signal.SIGKILL, "127.0.0.1"), (signal.SIGINT, "localhost"), (signal.SIGTERM, "127.0.0.2")]


@pytest.mark.slow
def test_each_way_of_stopping_leaves_no_process_and_loses_no_robot(tmp_path):
    port, keys = free_port(), []
    for stop, host in STOPS:
        with serving(tmp_path, port, "--host", host) as (process, url), admin(url, tmp_path) as operator:
            keys.append(operator.post("/robots", json={"id": stop.name}).json()["key"])
            with plain_client(url, keys[0]) as robot:
                assert "actions" in robot.infer(observation())
                started = psutil.Process(process.pid).children(recursive=True)
                assert {"redis-server", "raylet", "haproxy"} <= {child.name() for child in started}
                process.send_signal(stop)
                status = process.wait(30)
            if stop == signal.SIGKILL:
                eventually(lambda started=started: not any(map(alive, started)), 30)
            else:
                assert (status, [child for child in started if alive(child)]) == (0, [])
    assert {(tmp_path / name).stat().st_mode & 0o077 for name in ("admin-token", "read-token")} == {0}


def test_nothing_that_a_call_passes_through_runs_at_a_lowered_priority(service):
    serving = [
        child
        for child in psutil.Process(service.node.pid).children(recursive=True)
        if alive(child) and re.match("haproxy|ray::ServeRepli", child.name())
    ]
    assert len(serving) >= 2
    assert {child.nice() for child in serving} == {psutil.Process().nice()}


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
def test_when_a_replica_is_replaced_a_plain_socket_stays_and_our_client_moves(tmp_path, redis_server):
    redeploy = """
import sys, ray
from baton_service.demo import policy_settings
from baton_service.deploy.applications import deploy
from baton_service.settings import ServiceSettings
ray.init(address="auto")
deploy(ServiceSettings(policy=policy_settings("demo", compile=False, device="cpu", guidance=1), redis=sys.argv[1]))
"""
    with serving(tmp_path, free_port(), "--redis", redis_server.url) as (process, url), plain_client(url) as robot:
        ours = Robot(url, timeout_s=60)
        (node,) = psutil.Process(process.pid).children()
        (old,) = [child for child in node.children(recursive=True) if "PolicyReplica" in "".join(child.cmdline())]
        with subprocess.Popen([sys.executable, "-c", redeploy, redis_server.url], env=node.environ()) as operator:

            def draining_and_replaced():
                assert "actions" in robot.infer(observation())
                time.sleep(0.5)
                assert ours.infer(observation(), PROMPT).any()
                if " ongoing requests, 0.0s" not in (tmp_path / "service.log").read_text():
                    return False
                return '"guidance":1.0' in httpx.get(f"{url}/v1/policies", trust_env=False).text

            try:
                eventually(draining_and_replaced, 180)
            finally:
                operator.kill()
        time.sleep(3)
        assert "actions" in robot.infer(observation())
        robot.socket.close()
        eventually(lambda: not alive(old), 30)
        with ours:
            assert ours.infer(observation(), PROMPT).any()
        (config,) = Path(node.environ()["HOME"]).glob("*/haproxy.cfg")
        assert int(re.search(r"hard-stop-after (\d+)s", config.read_text())[1]) > 7 * 24 * 3600


def test_it_contacts_only_loopback_and_no_other_port_answers_without_a_token(tmp_path):
    isolate = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if not (shutil.which("strace") and shutil.which("ip")) or subprocess.run([*isolate, "true"]).returncode:
        assert not os.environ.get("CI")
        pytest.skip("needs strace, iproute2 and network namespaces")
    find_redis()  # while conda-forge can be reached
    trace = tmp_path / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto,sendmsg", "-s", "0", "-o", trace]
    knock = """
import http.client, grpc, psutil
from ray.serve.generated import serve_pb2, serve_pb2_grpc
for ip, port in (s.laddr for s in psutil.net_connections() if s.status == "LISTEN" and s.laddr.ip in ("0.0.0.0", "::")):
    if ip == "::":
        stub = serve_pb2_grpc.ASGIServiceStub(grpc.insecure_channel(f"127.0.0.1:{port}"))
        try:
            stub.HandleRequest(serve_pb2.ASGIRequest(), timeout=10)
        except grpc.RpcError as error:
            print(error.code().name)
    else:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
        connection.request("GET", "/metrics")
        print(connection.getresponse().status)
"""
    with serving(tmp_path, 8000, wrapper=[*isolate, *strace]) as (process, _):
        inside = ["nsenter", "--target", str(process.pid), "--user", "--preserve-credentials", "--net"]
        answers = subprocess.check_output([*inside, sys.executable, "-c", knock], text=True).split()
        started = psutil.Process(process.pid).children(recursive=True)
    assert not any(map(alive, started))
    assert set(answers) == {"401", "UNAUTHENTICATED"}
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text()))
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def refusal(tmp_path, *arguments):
    command = [BATON, "serve", "--port", str(free_port()), "--data-dir", tmp_path, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr


@pytest.mark.slow
def test_a_replicas_load_error_reaches_the_operator(tmp_path):
    folder = shutil.copytree(POLICY, tmp_path / "policy", ignore=shutil.ignore_patterns("model.safetensors"))
    assert "copy the whole checkpoint again" in refusal(tmp_path, folder)


def test_bad_options_and_a_taken_port_or_folder_are_named(tmp_path, service):
    assert "guidance: Input should be greater than or equal to 0, got -1" in refusal(tmp_path, "--guidance", "-1")
    assert "another --host or --port" in refusal(tmp_path, "--port", str(service.settings.port))
    assert "another --data-dir" in refusal(service.settings.data_dir)
