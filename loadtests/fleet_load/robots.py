"""A worker's robots. Each runs the client's real planner, as in `baton capacity`, on a socket or over REST."""

import contextlib
import itertools
import json
import random
import time
from collections import Counter
from dataclasses import asdict
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

import gevent
import gevent.event
import websocket
from geventhttpclient import HTTPClient
from locust.env import Environment
from locust.exception import StopUser

from baton_client import PolicySpec, Refusal, Schedule
from baton_client.address import Address
from baton_client.link import reconnection_pause
from baton_client.planner import Ask
from baton_client.wire import SUBPROTOCOL, pack, unpack
from baton_sim.capacity.pacer import GRAIN_S, Pacer
from baton_sim.capacity.replay import Kind, Replay
from baton_sim.capacity.scenes import Scenes

WARM_UP_S = 4.0
_CONNECT_S = 3.0
_OF_THE_QUEUE = {"late", "overloaded", "over_budget", "superseded"}  # these show in the score, and are no errors
_OFFLINE = Refusal("late", "there is no connection")  # whose loss has been counted
now = time.time  # so that robots of several workers can start their episodes together


class Floor:
    """What one process's robots share."""

    def __init__(self, environment: Environment, plan: dict[str, Any]) -> None:
        self.environment, self.policy = environment, PolicySpec.model_validate(plan["policy"])
        self.url, self.scenes = plan["url"], Scenes(**unpack(plan["scenes"]))
        self.robots: list[Robot] = []
        self.pacer, self.errors, self.rng = Pacer[Robot](), Counter[str](), random.Random()
        self._clock = gevent.spawn(self._tick)

    def begin(self, seconds: float) -> None:
        self.pacer.lags_ms.clear()
        for robot in self.robots:
            robot.replay.score_within((now(), now() + seconds))

    def results(self) -> dict[str, Any]:
        errors, self.errors = self.errors, Counter()
        scores = [asdict(robot.replay.score) for robot in self.robots if robot.is_online]
        away_s = max((robot.away_s for robot in self.robots), default=0)
        return {"scores": scores, "lag_ms": self.pacer.lag_ms, "errors": dict(errors), "away_s": away_s}

    def close(self) -> None:
        self._clock.kill()
        for robot in self.robots:
            robot.stop()

    def _tick(self) -> None:
        while True:
            for robot in self.pacer.due(now()):
                if ask := robot.replay.tick(robot.replay.next_tick, online=robot.is_online):
                    gevent.spawn(robot.call, ask)
            gevent.sleep(GRAIN_S)


class Robot:
    transport = ""
    is_online, away_s = True, 0.0

    def __init__(self, floor: Floor, key: str, kind: Kind) -> None:
        self._floor, self._kind, self._greenlet = floor, kind, gevent.getcurrent()
        self._address = Address(floor.url, key, rate=kind.decisions_per_s * floor.policy.executed_steps)

    def run(self) -> None:
        """Until its greenlet is killed."""
        raise NotImplementedError

    def stop(self) -> None:
        gevent.spawn_later(self.replay.pacing.timeout_s, self._greenlet.kill, StopUser())  # after its last reply

    def drop(self) -> None:
        """As a failing network would."""

    def call(self, ask: Ask) -> None:
        floor, sent_at, outcome = self._floor, now(), None
        options = self.replay.options(ask, sent_at - ask.at + floor.pacer.network_s)
        try:
            with gevent.Timeout(self.replay.pacing.timeout_s, Refusal("late", "no reply came")):
                reply = self._exchange(floor.rng.choice(floor.scenes.observations), options)
            floor.pacer.answered(now() - sent_at, reply["server_timing"]["infer_ms"])
            self.replay.answer(ask, reply["actions"], now())
        except Refusal as refusal:
            outcome = Refusal(refusal.code, refusal.code)
            if refusal.code not in _OF_THE_QUEUE:
                floor.errors[f"{refusal.code}: {refusal.detail}"] += 1
            self.replay.answer(ask, refusal if refusal.is_passing else Refusal("unavailable", ""), now())
        taken = {"response_time": (now() - sent_at) * 1000, "response_length": 0}
        floor.environment.events.request.fire(request_type=self.transport, name="call", exception=outcome, **taken)

    def _exchange(self, observation: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    def _start_moving(self) -> None:
        floor, every_s = self._floor, self._kind.episode_s
        # A kind that starts together does so in the middle of this window, and then after each episode.
        unscored = (now() // every_s + 1) * every_s if self._kind.together else now() + WARM_UP_S
        self.replay = Replay(self._kind, floor.policy, floor.scenes.risks, floor.rng, (unscored, unscored), now())
        floor.robots.append(self)
        floor.pacer.add(self)


class RestRobot(Robot):
    transport = "REST"

    def run(self) -> None:
        context = self._address.tls
        tls: dict[str, Any] = {"ssl_context_factory": lambda **_: context} if context else {}
        with contextlib.closing(HTTPClient.from_url(self._address.http_url, concurrency=2, **tls)) as self._http:
            self._start_moving()
            gevent.event.Event().wait()

    def _exchange(self, observation: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
        url = f"{self._address.http_url}/v1/policies/{self._floor.policy.name}/act"
        headers = {"Authorization": self._address.headers["Authorization"], "Content-Type": "application/msgpack"}
        try:
            with self._http.post(urlsplit(url).path, pack({**observation, "baton": options}), headers) as response:
                body = bytes(response.read())
                if response.status_code != 200:
                    raise Refusal.from_wire(json.loads(body))
        except (OSError, HTTPException, ValueError, KeyError) as error:
            raise Refusal("unavailable", type(error).__name__) from error
        reply: dict[str, Any] = unpack(body)
        return reply


class SocketRobot(Robot):
    """It reconnects and moves as the real client does."""

    transport = "socket"

    def __init__(self, floor: Floor, key: str, kind: Kind) -> None:
        super().__init__(floor, key, kind)
        self._ids, self._replies = itertools.count(), dict[int, Any]()
        self._lost_at, self._was_dropped, self._leaving = 0.0, False, gevent.event.Event()

    def run(self) -> None:
        self._socket, schedule = self._connect()
        self._start_moving()
        try:
            while True:
                self.replay.schedule, self.is_online, old = schedule, True, self._socket
                self._leaving.clear()
                gevent.spawn(self._read, old)
                self._leaving.wait()
                self._socket, schedule = self._connect()
                if not self.is_online:
                    self.away_s = max(self.away_s, now() - self._lost_at)
                gevent.spawn_later(self.replay.pacing.timeout_s, old.shutdown)
        finally:
            self._was_dropped = True
            self._socket.abort()

    def drop(self) -> None:
        self._was_dropped = True
        self._socket.abort()

    def _connect(self) -> tuple[websocket.WebSocket, Schedule]:
        address, failures = self._address.of_policy(self._floor.policy.name), itertools.count()
        refusal: Refusal | None = None
        while True:
            gevent.sleep(reconnection_pause(next(failures), refusal))
            refusal = None
            with contextlib.suppress(OSError, websocket.WebSocketException):
                socket = websocket.create_connection(
                    address.socket_url,
                    _CONNECT_S,
                    header=address.headers,
                    subprotocols=[SUBPROTOCOL],
                    suppress_origin=True,
                    http_no_proxy=["*"],
                    sslopt={"context": address.tls},
                )
                if "error" not in (hello := unpack(socket.recv_data()[1])):
                    socket.settimeout(None)
                    return socket, Schedule.model_validate(hello["schedule"], extra="ignore")
                refusal = Refusal.from_wire(hello["error"])
                socket.shutdown()

    def _read(self, socket: websocket.WebSocket) -> None:
        with contextlib.suppress(OSError, websocket.WebSocketException):
            while data := socket.recv():
                message = unpack(data)  # type: ignore[arg-type]
                if waiting := self._replies.get(message.get("id")):
                    waiting.set(message)
                elif "schedule" in message:
                    self.replay.schedule = Schedule.model_validate(message["schedule"], extra="ignore")
                elif "move" in message and socket is self._socket:
                    self._leaving.set()
        if socket is self._socket:
            if not self._was_dropped:
                self._floor.errors["a socket was closed"] += 1
            self.is_online, self._lost_at, self._was_dropped = False, now(), False
            for waiting in self._replies.values():
                waiting.set({"error": _OFFLINE.to_wire()})
            self._leaving.set()

    def _exchange(self, observation: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
        call_id = next(self._ids)
        waiting = self._replies[call_id] = gevent.event.AsyncResult()
        try:
            self._socket.send_binary(pack({**observation, "baton": {**options, "id": call_id}}))
            reply: dict[str, Any] = waiting.get()
        except (OSError, websocket.WebSocketException):
            reply = {"error": _OFFLINE.to_wire()}
        finally:
            del self._replies[call_id]
        if "error" in reply:
            raise Refusal.from_wire(reply["error"])
        return reply
