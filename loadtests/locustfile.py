"""Load tests with users that are paced like robots, and scored on starved ticks. See docs/load-tests.md.

locust -f loadtests/locustfile.py --headless --scenario ramp --robots 40
"""

import itertools
import logging
import sys
from typing import Any

import gevent
from locust import LoadTestShape, User, events, task
from locust.env import Environment

from baton_cli.options import plain_errors
from baton_sim.capacity.replay import Kind
from fleet_load.director import Director
from fleet_load.robots import Floor, RestRobot, SocketRobot

_SPAWNED_PER_S = 100
_BROKEN = 3


class _Process:
    """A master has the director, a worker has the floor, and a lone process has both."""

    director: Director | None = None
    floor: Floor
    tickets: list[Any]
    taken = itertools.count()


@events.init_command_line_parser.add_listener
def _add_options(parser: Any) -> None:
    add = parser.add_argument_group("Baton").add_argument
    add("--scenario", choices=["steady", "mixed", "ramp", "reconnect", "soak"], default="steady")
    add("--robots", type=_positive(int), default=20, help="How many; for a ramp, at its start.")
    add("--seconds", type=_positive(float), help="How long: 30; for each step of a ramp, 15; for a soak, 1200.")
    add("--transport", choices=["socket", "rest", "both"], default="socket", help="With both, a third use REST.")
    add("--local-fraction", type=float, default=0.75)
    add("--fleet", help="YAML that lists kinds of robots, as for `baton capacity`.")
    add("--recordings", help="Episodes whose frames and risks they replay.")
    add("--policy", help="Its name, if it is not the default.")
    add("--data-dir", help="Where the admin token is, unless BATON_ADMIN_TOKEN is set.")
    add("--report", default="baton-load.html", help="JSON goes beside it.")


def _positive(kind: Any) -> Any:
    def positive(text: str) -> Any:
        if not 0 < (number := kind(text)) < 1e7:
            raise ValueError(text)
        return number

    return positive


@events.init.add_listener
def _listen(environment: Environment, **_: Any) -> None:
    runner: Any = environment.runner
    logging.getLogger("httpx").setLevel(logging.WARNING)

    def plan(data: dict[str, Any]) -> None:
        _Process.floor = Floor(environment, data)

    def tickets(data: list[Any]) -> None:
        _Process.tickets = data

    def begin(data: dict[str, Any]) -> None:
        _Process.floor.begin(data["seconds"])
        for robot in _Process.floor.robots * data["drop"]:
            robot.drop()

    handlers: dict[str, Any] = {
        "plan": plan,
        "tickets": tickets,
        "begin": begin,
        "end": lambda _: runner.send_message("results", _Process.floor.results()),
        "results": lambda data: _Process.director and _Process.director.results.put(data),
        "rest": lambda _: _Process.floor.close(),
    }
    for name, handle in handlers.items():
        runner.register_message(name, lambda msg, handle=handle, **_: handle(msg.data))


class Arm(User):
    @task
    def work(self) -> None:
        key, kind, transport = _Process.tickets[next(_Process.taken)]
        (RestRobot if transport == RestRobot.transport else SocketRobot)(_Process.floor, key, Kind(**kind)).run()


class Scenario(LoadTestShape):
    _directing: Any = None

    def tick(self) -> tuple[int, float] | None:
        self._directing = self._directing if self._directing is not None else gevent.spawn(self._direct)
        return None if self._directing.dead else (_Process.director.robots if _Process.director else 0, _SPAWNED_PER_S)

    def _direct(self) -> None:
        environment: Any = self.runner and self.runner.environment
        options, environment.process_exit_code = environment.parsed_options, _BROKEN
        options.seconds = options.seconds or {"ramp": 15, "soak": 1200}.get(options.scenario, 30)
        environment.events.quitting.add_listener(lambda **_: self._directing.kill())  # which removes the robots
        try:
            with plain_errors(on_signals=False):
                _Process.director = Director(environment)
                environment.process_exit_code = _Process.director.run()
        except SystemExit as error:
            print(error, file=sys.stderr)
