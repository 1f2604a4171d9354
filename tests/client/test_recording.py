import io
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from baton_client import BatonError, Decision, Recorder, Robot
from baton_client.body import Sensed
from baton_client.recording import Header, Recording
from baton_client.wire import pack
from tests.samples import PROMPT, observation, spec


def record(server, recorder, ticks=10, **options):
    with Robot(server.url, stepped=True, recorder=recorder, **options) as robot, robot.episode(PROMPT) as episode:
        for tick in range(ticks):
            assert robot.needs_observation
            images = dict.fromkeys(("scene", "wrist"), np.full((16, 16, 3), (10 * tick, 0, 200), np.uint8))
            robot.act({"images": images, "state": [tick, 0, 0, 0]})
            if tick % 3 == 0:
                robot.sent([-tick] * 4)
        episode.success = np.True_
    return episode.recording


def test_a_recording_pairs_each_observation_with_what_was_really_sent(server, tmp_path):
    recording = Recording.load(record(server, Recorder(tmp_path), colour_order="bgr"))
    assert (recording.header.prompt, recording.header.policy.name, recording.success) == (PROMPT, "mock", True)
    assert [tick.state[0] for tick in recording.ticks] == list(range(10))
    assert [tick.action[0] for tick in recording.ticks] == [0, 0.5, 0.5, -3, 0.5, 0.5, -6, 0.5, 0.5, -9]
    pixel = Image.open(io.BytesIO(recording.ticks[9].images["wrist"])).getpixel((8, 8))
    assert pixel == pytest.approx((200, 0, 90), abs=2)


def test_at_the_cap_old_recordings_stay_and_the_robot_goes_on(server, tmp_path, caplog):
    size = (first := record(server, Recorder(tmp_path))).stat().st_size
    recorder = Recorder(tmp_path, max_gb=2.5 * size / 1e9)
    second, third = record(server, recorder), record(server, recorder, ticks=25)
    assert third is None
    assert set(tmp_path.iterdir()) == {first, second}
    assert "reached its cap" in caplog.text


def test_a_real_time_robot_never_waits_for_the_disk(tmp_path, monkeypatch, caplog):
    disk = threading.Event()
    monkeypatch.setattr("baton_client.recording.pack", lambda record: disk.wait() and pack(record))
    take = Recorder(tmp_path).begin(Header(prompt=PROMPT, policy=spec(), robot=None, control_hz=30), patient=False)
    for _ in range(200):
        take.add(Sensed(observation()["images"], np.zeros(4)), np.zeros(4), Decision("remote", None, 0, False))
    disk.set()
    assert take.end(True) is None
    assert "fell behind" in caplog.text
    assert not any(tmp_path.iterdir())


def test_format_1_opens_and_a_damaged_or_newer_recording_is_refused(tmp_path):
    stored, path = Path(__file__).with_name("format-1.episode"), tmp_path / "bad.episode"
    recording = Recording.load(stored)
    assert (len(recording.ticks), recording.ticks[3].action, recording.success) == (4, [-3] * 4, True)
    for length in (0, 100, stored.stat().st_size // 2, -3):
        path.write_bytes(stored.read_bytes()[:length])
        with pytest.raises(BatonError, match="not a whole recording"):
            Recording.load(path)
    path.write_bytes(pack({"format": 2}) + pack({}))
    with pytest.raises(BatonError, match="format 1, got 2"):
        Recording.load(path)
