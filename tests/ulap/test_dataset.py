"""From recordings to a LeRobot dataset to trajectories, and what is said of a dataset that will not do."""

import re
import shutil

import numpy as np
import pandas
import pytest
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.datasets.utils import BackwardCompatibilityError
from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset
from packaging.version import Version

from baton_client import BatonError, Decision, Recorder
from baton_client.body import Sensed
from baton_client.recording import Header
from baton_ulap import Variant, build_bundle
from baton_ulap.convert import convert
from baton_ulap.dataset import Dataset
from tests.checkpoints import edit_json
from tests.ulap.toy import POLICY, STEPS, Patches, grey
from tests.ulap.v21_dataset import write_v21_dataset, write_video

NAMED = POLICY.model_copy(update={"joint_names": ["a", "b"], "action_low": [0, -20], "action_high": [20, 0]})
TICKS, DATA, VIDEO = 14, "data/chunk-000/file-000.parquet", "videos/observation.images.eye/chunk-000/file-000.mp4"
V21_DATA = "data/chunk-000/episode_000001.parquet"
V21_VIDEO = "videos/chunk-000/observation.images.eye/episode_000001.mp4"


def record(folder, success, policy=NAMED, size=(64, 64)):
    take = Recorder(folder).begin(Header(prompt="up", policy=policy, robot="arm", control_hz=30), patient=True)
    for tick, frame in enumerate(grey(np.arange(TICKS) / 16, 128)):
        sensed = Sensed({"eye": frame[: size[0], : size[1]]}, np.float32([tick, 0]))
        take.add(sensed, np.float32([tick, -tick]), Decision("local" if tick == 9 else "remote", None, 0, False))
    return take.end(success)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    for index, success in enumerate((True, False, None, True, True)):
        path = record(folder / "recordings", success)
        path.rename(path.with_stem(str(index)))  # recordings of the same second sort by a random suffix
    for kind in ("video", "images"):
        counts = convert([folder / "recordings"], folder / kind, video=kind == "video")
        assert [counts[key] for key in ("frames", "successes", "failures", "unknown")] == [5 * TICKS, 3, 1, 1]
    return folder


def read_trajectories(root, policy=NAMED, cameras=None, **options):
    episodes, _ = Dataset(str(root)).select_episodes(policy, cameras or {})
    return [episode.to_trajectory(policy.executed_steps, **options) for episode in episodes]


@pytest.mark.parametrize("kind", ["video", "images"])
def test_the_successful_episodes_come_back_with_their_frames_aligned(made, kind):
    assert LeRobotDataset("any/name", made / kind, video_backend="pyav")[15]["action"].tolist() == [1, -1]
    *_, last = found = read_trajectories(made / kind, Dataset(str(made / kind)).policy, previous_frames=True)
    assert (len(found), last.prompt, last.ticks, last.local.nonzero()[0].tolist()) == (3, "up", [0, 4, 8, 12], [9])
    assert last.actions[:, 0].tolist() == list(range(TICKS))
    assert last.states[:, 0].tolist() == last.ticks
    assert last.images["eye"].mean((1, 2, 3)) == pytest.approx(np.array(last.ticks) * 16, abs=4)
    assert len({trajectory.source for trajectory in found}) == 3


def test_named_joints_are_put_in_the_policys_order_and_cameras_can_be_renamed(made):
    swapped = {"joint_names": ["b", "a"], "action_low": None, "cameras": {"head": (8, 8)}}
    first, *_ = read_trajectories(made / "images", NAMED.model_copy(update=swapped), {"head": "eye"})
    assert (first.actions[3].tolist(), list(first.images)) == ([-3, 3], ["head"])


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def edit_table(root, change, path=DATA):
    change(pandas.read_parquet(root / path)).to_parquet(root / path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "there is no directory"),
        (lambda root: (root / "meta/info.json").unlink(), "no meta/info.json"),
        (lambda root: cut(root / "meta/info.json"), "cannot read .*info.json"),
        (
            lambda root: edit_json(root / "meta/info.json", lambda info: info.update(codebase_version="v1.6")),
            "expected codebase_version v2.0, v2.1 or v3 .* got v1.6",
        ),
        (lambda root: shutil.rmtree(root / "meta/episodes"), "expected the 5 episodes .* got 0 .* cut short"),
        (lambda root: (root / "meta/tasks.parquet").unlink(), "tasks.parquet"),
        (lambda root: cut(root / DATA), f"cannot read .*{DATA}"),
        (lambda root: (root / DATA).unlink(), f"cannot read .*{DATA}"),
        (lambda root: (root / VIDEO).unlink(), f"cannot read .*{VIDEO}"),
        (lambda root: cut(root / VIDEO), r"cannot read .*observation.images.eye"),
        (
            lambda root: edit_table(root, lambda t: t.assign(action=t.action * np.nan)),
            "episode 0: expected finite action, got .*nan",
        ),
        (lambda root: edit_table(root, lambda t: t.assign(**{"next.success": False})), "next.success is never true"),
        (
            lambda root: edit_table(root, lambda t: t.assign(**{"next.success": t.index == 0})),
            "at least 2 episodes of 'up'",
        ),
        (
            lambda root: edit_table(root, lambda t: t.assign(task_index=t.index % 2)),
            "3 of 3 episodes are unusable; episode 0: expected one non-empty task",
        ),
    ],
)
def test_damage_is_named_before_training_starts(made, tmp_path, monkeypatch, damage, cause):
    monkeypatch.setattr("baton_ulap.build.Training", None)
    damage(root := shutil.copytree(made / "video", tmp_path / "copy"))
    with pytest.raises(BatonError, match=cause):
        build_bundle(read_trajectories(root), NAMED, Patches())


def test_truncated_v3_table_skips_only_the_last_episode(made, tmp_path):
    root = shutil.copytree(made / "video", tmp_path / "copy")
    edit_table(root, lambda table: table[:-3])
    episodes, skipped = Dataset(str(root)).select_episodes(NAMED, {})
    assert 4 not in [episode.files.index for episode in episodes]
    assert skipped == {4: f"expected 14 frames in {root / DATA}, got 11"}


@pytest.mark.parametrize(
    ("policy", "variant", "cause"),
    [
        ({"cameras": {"top": (8, 8)}}, {}, r"expected the camera 'top', got \['eye'\]"),
        ({"state_dim": 3}, {}, "expected 3 values of observation.state, as the policy has, got 2"),
        ({"control_hz": 50}, {}, "expected the policy's 50 frames a second, got 30"),
        ({"executed_steps": 50}, {}, "expected more frames than executed_steps=50, got 14"),
        ({"action_type": "delta"}, {"relative_joints": [0]}, "expected a policy of absolute actions"),
        ({}, {"horizon": STEPS - 1}, "horizon: expected at least"),
        ({}, {"instructions": {"down": [1, 2]}}, r"got none for \['up'\]"),
    ],
)
def test_a_dataset_that_does_not_suit_the_policy_is_refused(made, monkeypatch, policy, variant, cause):
    monkeypatch.setattr("baton_ulap.build.Training", None)
    policy, variant = NAMED.model_copy(update=policy), Variant(image_size=(8, 8), **variant)
    with pytest.raises(BatonError, match=cause):
        build_bundle(read_trajectories(made / "video", policy), policy, Patches(), variant=variant)


@pytest.fixture
def v21_root(tmp_path):
    """Episode `index` has the actions (index, tick), and frames of brightness 16 * tick."""
    ticks = np.arange(TICKS)
    episodes = [
        {
            "action": np.stack([np.full(TICKS, index), ticks], 1),
            "state": np.stack([ticks, -ticks], 1),
            "images": {"eye": grey(ticks / 16, 32)},
        }
        for index in range(3)
    ]
    return write_v21_dataset(tmp_path / "dataset", episodes, tasks=["up", " ", "down"], fps=30)


def test_v21_dataset_reads_as_lerobot_reads_its_conversion(v21_root, tmp_path):
    converted_root = shutil.copytree(v21_root, tmp_path / "converted")
    convert_dataset("any/name", root=converted_root, push_to_hub=False)
    expected = LeRobotDataset("any/name", converted_root, video_backend="pyav")[2 * TICKS + 8]
    episode = Dataset(str(v21_root)).select_episodes(POLICY, {}).episodes[2]
    observation = episode.read_observation(8)
    assert episode.prompt == expected["task"]
    assert episode.actions[8].tolist() == expected["action"].tolist() == [2, 8]
    assert observation["state"].tolist() == expected["observation.state"].tolist()
    assert observation["images"]["eye"] == pytest.approx(
        255 * expected["observation.images.eye"].permute(1, 2, 0).numpy()
    )


def test_v21_dataset_is_not_modified(v21_root):
    def list_files():
        return {path: path.stat().st_mtime_ns for path in v21_root.parent.rglob("*")}

    before = list_files()
    assert read_trajectories(v21_root, POLICY)[0].images["eye"].shape == (3, 32, 32, 3)
    assert list_files() == before


def test_v21_hub_dataset_is_downloaded_without_conversion(v21_root, monkeypatch):
    def reject_version(repo_id, **_):
        raise BackwardCompatibilityError(repo_id, Version("2.1"))

    monkeypatch.setattr("baton_ulap.dataset_index.LeRobotDataset", reject_version)
    monkeypatch.setattr("baton_ulap.dataset_index.snapshot_download", lambda *_, **__: v21_root)
    assert len(read_trajectories("owner/name", POLICY)) == 3


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda root: edit_table(root, lambda t: t.assign(task_index=1), V21_DATA), r"non-empty task, got \[' '\]"),
        (lambda root: edit_table(root, lambda t: t.assign(task_index=7), V21_DATA), r"non-empty task, got \[''\]"),
        (
            lambda root: edit_table(root, lambda t: t.assign(task_index=2 * (t.index > 5)), V21_DATA),
            r"one non-empty task, got \['down', 'up'\]",
        ),
        (lambda root: edit_table(root, lambda t: t.assign(task_index=2), V21_DATA), "2 episodes of 'down', got 1"),
        (lambda root: edit_table(root, lambda t: t.assign(action=t.action * np.nan), V21_DATA), "finite action"),
        (lambda root: (root / V21_DATA).unlink(), f"cannot read .*{V21_DATA}"),
        (lambda root: (root / V21_VIDEO).unlink(), f"cannot read .*{V21_VIDEO}"),
        (lambda root: write_video(root / V21_VIDEO, grey(np.zeros(TICKS - 1), 32), 30), "a frame at 0.43 s"),
    ],
)
def test_unusable_episode_is_skipped_with_its_reason(v21_root, damage, reason):
    damage(v21_root)
    episodes, skipped = Dataset(str(v21_root)).select_episodes(POLICY, {})
    assert [episode.actions[0, 0] for episode in episodes] == [0, 2]
    assert list(skipped) == [1]
    assert re.search(reason, skipped[1])


def test_recordings_that_do_not_belong_together_make_no_dataset_and_none_is_overwritten(made, tmp_path):
    with pytest.raises(BatonError, match="baton ulap convert"):
        Dataset(str(made / "recordings"))
    with pytest.raises(BatonError, match="expected a new folder"):
        convert([made / "recordings"], made / "video")
    record(tmp_path / "wide", True, size=(64, 128))
    record(tmp_path / "other", True, NAMED.model_copy(update={"fingerprint": "g"}))
    cut(record(tmp_path / "cut", True))
    for folder, cause in (("wide", "cameras shaped like"), ("other", "one policy"), ("cut", "not a whole recording")):
        with pytest.raises(BatonError, match=cause):
            convert([made / "recordings", tmp_path / folder], tmp_path / "out")
    assert not (tmp_path / "out").exists()
