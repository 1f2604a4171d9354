"""The parts of `baton eval` that need no service."""

import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lerobot.envs import make_env_config, make_task_env  # here, as Triton crashes if it loads after a GL context

from baton_client import PolicySpec, Refusal
from baton_service.errors import SetupError
from baton_sim.evaluation.arm import Attempt
from baton_sim.evaluation.conditions import Condition, Plan, Result
from baton_sim.evaluation.drivers import extrapolate
from baton_sim.evaluation.environments import Source
from baton_sim.evaluation.folder import Folder
from baton_sim.evaluation.report import save_report, verdict
from baton_sim.evaluation.summary import compare, summarise, wilson
from baton_sim.suites import make_world

ALONE = Condition(guidance=0.5)
ABOUT = {"policy": "<b>", "env": "demo", "tasks": ["a"], "call_s": 0.2, "prediction_s": 0.02}
POLICY = PolicySpec.model_construct(horizon=16, executed_steps=8, guidance=0.5, max_guidance=3)


def episodes(condition, successes, calls=10, predictions=0):
    shared = {"condition": condition, "task": "a", "ticks": 80, "atv": 0.1, "jerk": 0.1, "predictions": predictions}
    return {i: Result(index=i, success=success, calls=calls, **shared) for i, success in enumerate(successes)}


def local(fraction, method="fixed"):
    return Condition(guidance=0.5, method=method, local_fraction=fraction)


def test_a_plan_holds_each_condition_that_can_run_once():
    assert [
        str(c) for c in Plan(guidance_scales=[0, 0.5], local_fractions=[0, 0.5, 0.8, 1]).conditions(POLICY, True)
    ] == [
        *("VLA only, λ 0.5", "VLA only, λ 0"),
        *(f"fixed, local {fraction}, λ 0.5" for fraction in (0.5, 0.8, 1)),
        *(f"risk, local {fraction}, λ 0.5" for fraction in (0.5, 0.8)),
        "longer, local 0.5, λ 0.5",
        *(f"extrapolate, local {fraction}, λ 0.5" for fraction in (0.5, 0.8)),
    ]
    assert {c.method for c in Plan().conditions(POLICY, False)} == {"vla", "longer", "extrapolate"}
    assert {c.method for c in Plan(guidance_scales=[0]).conditions(POLICY, True)} == {"vla"}


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"methods": ["risk"]}, "methods: .* need a predictor"),
        ({"delay": 8}, "delay: expected at most 7"),
        ({"guidance_scales": [4]}, "guidance_scales: expected at most 3"),
        ({"risk": {"treshold": 1}}, "risk: expected some of .* got \\['treshold'\\]"),
    ],
)
def test_what_a_policy_cannot_do_is_named(fields, error):
    with pytest.raises(Refusal, match=error):
        Plan(**fields).conditions(POLICY, False)


def test_intervals_cover_the_truth_about_19_times_in_20():
    rng, hits = np.random.default_rng(0), np.zeros(2)
    for _ in range(100):
        theirs = rng.random(80) < 0.8
        ours = theirs & (rng.random(80) < 0.85)
        found = wilson(theirs.tolist()), compare(*(episodes(ALONE, s.tolist()) for s in (ours, theirs)))["success_kept"]
        hits += [each["low"] <= truth <= each["high"] for each, truth in zip(found, (0.8, 0.85), strict=True)]
    assert all(88 <= count < 100 for count in hits)


def test_the_summary_follows_the_papers_definitions(tmp_path):
    results = {
        ALONE: episodes(ALONE, [True] * 100),
        local(0.5): episodes(local(0.5), [True] * 99 + [False], 5, 5),
        local(0.8): episodes(local(0.8), [True] * 96 + [False] * 4, 2, 8),
        local(0.8, "risk"): episodes(local(0.8, "risk"), [True] * 97 + [False] * 3, 3, 8),
        local(1): episodes(local(1), [True] * 40 + [False] * 10, 1, 9),
    }
    summary = summarise(results, ABOUT, 0.95)
    points = {point["name"]: point for point in summary["points"]}
    against = points[str(local(0.8))]["against_vla"]
    assert (against["success_kept"]["value"], against["call_reduction"]["value"]) == pytest.approx((0.96, 0.8))
    assert against["speed_up"] == pytest.approx(10 * 0.2 / (2 * 0.2 + 8 * 0.02))
    assert points[str(local(1))]["against_vla"]["pairs"] == 50
    assert points[str(local(0.8, "risk"))]["against_fixed"]["name"] == str(local(0.8))
    assert summary["recommendation"]["schedule"] == {"mode": "fixed", "local_fraction": 0.8}
    assert "could be luck" in verdict(summary)
    assert summarise(results, ABOUT, 0.9)["recommendation"]["is_certain"]
    assert verdict(summarise(results, ABOUT, 1)).startswith("No local fraction")
    save_report(summary, tmp_path)
    assert "<b>" not in (tmp_path / "report.html").read_text()


def test_a_policy_that_never_succeeds_gets_a_report_and_no_recommendation(tmp_path):
    summary = summarise({c: episodes(c, [False]) for c in (ALONE, local(1), Condition(guidance=0))}, ABOUT, 0.95)
    save_report(summary, tmp_path)
    assert summary["recommendation"] is None
    assert "NaN" not in (tmp_path / "report.json").read_text()


@given(cut=st.integers(0, 600))
def test_a_folder_that_was_cut_off_keeps_its_whole_lines(tmp_path_factory, cut):
    path, written = tmp_path_factory.mktemp("study"), episodes(ALONE, [True] * 3)
    text = "".join(result.model_dump_json() + "\n" for result in written.values())[:cut]
    (path / "episodes.jsonl").write_text(text)
    with Folder.opened(path) as folder:
        assert len(folder.results.get(ALONE, {})) == text.count("\n")
        for result in list(written.values())[text.count("\n") :]:
            folder.add(result)
    with Folder.opened(path) as folder:
        assert folder.results == {ALONE: written}


def test_a_study_in_format_1_opens_whole_and_takes_no_other_studys_episodes(tmp_path):
    (tmp_path / "study.json").write_text('{"version": 1, "fingerprint": "a"}')
    (tmp_path / "episodes.jsonl").write_text(
        '{"condition":{"method":"risk","local_fraction":0.9,"guidance":0.5,"delay":3,"continuity":true,'
        '"risk":[["gap_factor",2.0]]},"index":4,"task":"a","success":true,"ticks":9,"calls":1,"predictions":2,'
        '"atv":0.1,"jerk":0.2}\n'
    )
    with Folder.opened(tmp_path) as folder:
        folder.claim({"fingerprint": "a"})
        ((condition, held),) = folder.results.items()
        assert (condition.schedule.gap_factor, condition.delay, held[4].predictions) == (2, 3, 2)
        assert not folder.unbroken()
        with pytest.raises(SetupError, match="fingerprint is 'a', and not 'b'"):
            folder.claim({"fingerprint": "b"})
        with pytest.raises(SetupError, match="another evaluation"), Folder.opened(tmp_path):
            pass


def test_extrapolation_follows_the_line_and_holds_the_gripper():
    ramp = np.arange(12, dtype=np.float32)[:, None] * [1, 1]
    np.testing.assert_allclose(extrapolate(ramp[:8], 12, [False, True])[8:], [[n, 7] for n in range(8, 12)], atol=1e-4)


def test_smoothness_is_of_the_first_64_ticks():
    class Cubic:
        max_steps, ticks = 100, 0

        def reset(self, seed, attempt): ...

        def step(self, action):
            self.ticks += 1

        def position(self):
            return np.array([min(self.ticks, 70) ** 3, 0], np.float32)

    attempt = Attempt(Cubic(), 0, 0)
    while attempt.success is None:
        attempt.step(np.array([min(len(attempt.actions), 70), 0], np.float32))
    assert (attempt.success, len(attempt.actions), attempt.atv, attempt.jerk) == (False, 100, 0.5, 6)


def test_hard_placements_are_outside_the_predictors_and_moving_goals_can_be_reached():
    def sides(twist):
        with contextlib.closing(make_world(f"drawer-open-v3:{twist}")) as world:
            return [abs((world.reset(seed), world.landmarks())[1][0] + world.hand[0]) for seed in range(20)]

    assert max(sides("middle")) < min(sides("outer"))
    with contextlib.closing(make_world("window-open-v3:moving")) as world:
        world.reset(0)
        goal = world.landmarks()[3] + world.hand[0]
        world.step(np.zeros(4, np.float32))
        assert abs(world.landmarks()[3] + world.hand[0] - goal) > 0.0009
        assert any(world.step(world.expert_action()) for _ in range(199))


def test_lerobots_meta_world_is_seen_as_lerobot_eval_sees_it():
    source = Source.named("lerobot:metaworld", "drawer-open-v3", {})
    theirs, action = make_task_env(make_env_config("metaworld", task="drawer-open-v3")), np.full(4, 0.5, np.float32)
    with contextlib.closing(source.open(*source.tasks)) as ours, contextlib.closing(theirs):
        theirs.reset(seed=5)
        expected = theirs.step(action[None])[0]
        ours.reset(5, 0)
        assert ours.step(action) is None
        np.testing.assert_array_equal(ours.observe()["images"]["image"], expected["observation.image"][0])
        np.testing.assert_array_equal(ours.observe()["state"], expected["observation.state"][0])
        assert (ours.prompt, ours.max_steps) == (*theirs.call("task_description"), *theirs.call("_max_episode_steps"))


@pytest.mark.parametrize(
    ("env", "task", "error"),
    [
        ("hrad", None, "env: expected one of"),
        ("demo", "door", "task: expected some of"),
        ("lerobot:nothing", None, "cannot make lerobot:nothing.*not registered"),
        ("lerobot:metaworld", "door", "cannot make lerobot:metaworld.*door"),
        ("gym:Nothing-v0", None, "cannot make gym:Nothing-v0"),
        ("gym:Pendulum-v1", None, "prompt: expected --prompt"),
    ],
)
def test_an_environment_that_cannot_be_made_is_named(env, task, error):
    with pytest.raises((Refusal, SetupError), match=error):
        Source.named(env, task, {}).open(f"{task}/0" if task else env.removeprefix("gym:"))


def test_simulator_output_stays_off_stdout(monkeypatch, capsys):
    monkeypatch.setattr("baton_sim.evaluation.environments._lerobot_tasks", lambda _: print("banner") or {"task": None})
    Source.named("lerobot:metaworld", "drawer-open-v3", {})
    assert capsys.readouterr() == ("", "banner\n")
