"""examples/so101.py releases the motors only after its prompt is answered."""

import contextlib
import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from baton_client import Refusal, RobotStop


class FakeArm(contextlib.AbstractContextManager):
    """Like LeRobot's follower, it disables torque on exit if its config says so, which is the default."""

    def __init__(self):
        self.config = SimpleNamespace(disable_torque_on_disconnect=True)
        self.events = []

    def __exit__(self, *_):
        self.events.append("release" if self.config.disable_torque_on_disconnect else "hold")


def run_example(drive_error, prompt_error=None):
    arm = FakeArm()

    def prompt(_):
        arm.events.append("prompt")
        if prompt_error:
            raise prompt_error

    run = runpy.run_path(Path(__file__).parents[2] / "examples/so101.py")["run"]
    run.__globals__.update(drive=Mock(side_effect=drive_error), input=prompt)
    with contextlib.suppress(KeyboardInterrupt, EOFError, ConnectionError):
        run(arm, "ws://127.0.0.1", "pick", 1)
    return arm.events


@pytest.mark.parametrize("error", [None, KeyboardInterrupt, RobotStop(Refusal("paused", "paused")), ConnectionError])
def test_prompt_precedes_release(error):
    assert run_example(error) == ["prompt", "release"]


@pytest.mark.parametrize("error", [KeyboardInterrupt, EOFError])
def test_unanswered_prompt_keeps_torque(error):
    assert run_example(KeyboardInterrupt, error) == ["prompt", "hold"]
