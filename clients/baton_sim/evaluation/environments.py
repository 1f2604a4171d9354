"""Where episodes run: the demo's suites, LeRobot's simulators, or any gymnasium environment."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import gymnasium
import numpy as np
from lerobot.sim.integrations.utils import canonical_observation
from pydantic import Field

from baton_client import Refusal
from baton_client.errors import describe
from baton_client.messages import Message
from baton_client.wire import Floats
from baton_service.errors import SetupError
from baton_sim.suites import SUITES, make_world
from baton_sim.world import MAX_STEPS

_GYM, _LEROBOT = "gym:", "lerobot:"
_USUAL_LIMIT = 1000


class Environment(Protocol):
    prompt: str
    max_steps: int

    def reset(self, seed: int, attempt: int) -> None:
        """`attempt` counts this task's episodes from 0."""

    def observe(self) -> Mapping[str, Any]: ...

    def step(self, action: Floats) -> bool | None:
        """Whether the episode has succeeded, once it is over."""

    def position(self) -> Floats:
        """What jerk is measured on."""

    def close(self) -> None: ...


class Source(Message):
    """Enough to open the same environments in another process."""

    env: str
    options: dict[str, Any] = Field(default={})
    tasks: list[str]
    prompt: str | None = None
    max_steps: int | None = Field(default=None, ge=1)
    settings: dict[str, Any] | None = Field(default=None, exclude=True)
    """LeRobot's, which take torch to work out."""

    @classmethod
    def named(cls, env: str, task: str | None, options: dict[str, Any], **more: Any) -> "Source":
        settings = None
        with _blamed_on(env), contextlib.redirect_stdout(sys.stderr):  # LIBERO prints, and stdout is for the report
            if env.startswith(_LEROBOT):
                from lerobot.envs import make_env_config

                chosen = options | ({"task": task} if task else {})
                settings = make_env_config(env.removeprefix(_LEROBOT), **chosen).sim_settings()
                tasks = list(_lerobot_tasks(settings))
            elif env.startswith(_GYM) and not task:
                tasks = [env.removeprefix(_GYM)]
            elif env.startswith(_GYM) or options:
                raise Refusal.invalid("task" if env.startswith(_GYM) else "env_option", f"none with {env}", "some")
            else:
                tasks = _suite_tasks(env, task)
        return cls(env=env, options=options, tasks=tasks, settings=settings, **more)

    @property
    def is_light(self) -> bool:
        """Whether a process can afford to keep every task open."""
        return self.env in SUITES

    def open(self, task: str) -> Environment:
        opened: Environment
        with _blamed_on(self.env):
            if self.is_light:
                opened = _Suite(task)
            elif self.settings:
                canonical = _integration(self.settings).canonical_observation
                opened = _Gym(_lerobot_tasks(self.settings)[task](), canonical, self.prompt)
            else:
                opened = _Gym(gymnasium.make(task, **self.options), canonical_observation, self.prompt)
        opened.prompt, opened.max_steps = self.prompt or opened.prompt, self.max_steps or opened.max_steps
        return opened


@contextlib.contextmanager
def _blamed_on(env: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, KeyError, TypeError, ValueError, gymnasium.error.Error) as error:
        raise SetupError(f"env: cannot make {env}: {type(error).__name__}: {error}") from error


def _suite_tasks(suite: str, named: str | None) -> list[str]:
    if suite not in SUITES:
        raise Refusal.invalid("env", f"one of {list(SUITES)}, lerobot:TYPE or gym:ID", describe(suite))
    tasks = [name.strip() for name in named.split(",")] if named else SUITES[suite]
    if not set(tasks) <= set(SUITES[suite]):
        raise Refusal.invalid("task", f"some of {SUITES[suite]}", describe(named))
    return tasks


def _integration(settings: dict[str, Any]) -> Any:
    return importlib.import_module(f"lerobot.sim.integrations.{settings['type']}")


def _lerobot_tasks(settings: dict[str, Any]) -> dict[str, Callable[[], gymnasium.Env[Any, Any]]]:
    suites = _integration(settings).env_fns(task=settings["task"], n_envs=1, **settings["kwargs"])
    return {f"{suite}/{number}": make for suite, tasks in suites.items() for number, (make,) in tasks.items()}


class _Suite:
    """Renders only when it is asked to."""

    def __init__(self, task: str) -> None:
        self._world = make_world(task)
        self.prompt, self.max_steps = self._world.prompt, MAX_STEPS

    def reset(self, seed: int, attempt: int) -> None:
        self._world.reset(seed)

    def observe(self) -> Mapping[str, Any]:
        return vars(self._world.observe())

    def step(self, action: Floats) -> bool | None:
        return self._world.step(action) or None

    def position(self) -> Floats:
        return self._world.hand

    def close(self) -> None:
        self._world.close()


class _Gym:
    """As in `lerobot-eval`, an episode has succeeded if any step says so."""

    def __init__(self, env: gymnasium.Env[Any, Any], canonical: Callable[[Any], Any], prompt: str | None) -> None:
        self._env, self._canonical, self._sensed = env, canonical, None
        self.prompt = prompt or getattr(env.unwrapped, "task_description", "")
        limit = env.spec.max_episode_steps if env.spec else getattr(env, "_max_episode_steps", None)
        self.max_steps = limit or _USUAL_LIMIT
        if not self.prompt:
            raise Refusal.invalid("prompt", "--prompt, since the environment has no task_description", "nothing")
        if not isinstance(env.observation_space, gymnasium.spaces.Dict) and env.render_mode != "rgb_array":
            expected = "render_mode=rgb_array, since the environment's observation is only a state"
            raise Refusal.invalid("env_option", expected, "none")

    def reset(self, seed: int, attempt: int) -> None:
        if hasattr(self._env, "init_state_id"):  # LIBERO takes its stored states in turn, whatever the seed
            self._env.init_state_id = attempt
        self._sensed, _ = self._env.reset(seed=seed)

    def observe(self) -> Mapping[str, Any]:
        if not isinstance(self._sensed, Mapping):
            return {"images": {"image": self._env.render()}, "state": self._sensed}
        if "images" in self._sensed:
            return self._sensed
        fields = self._canonical(self._sensed)
        images = {key.rpartition(".")[2]: value for key, value in fields.items() if value.dtype == np.uint8}
        return {"images": images, "state": fields.get("observation.state")}

    def step(self, action: Floats) -> bool | None:
        self._sensed, _, terminated, truncated, info = self._env.step(action)
        success = info.get("is_success", info.get("success"))
        if success is None and (terminated or truncated):
            raise Refusal.invalid("env", "`is_success` or `success` in the last step's info", describe(list(info)))
        return bool(success) if success or terminated or truncated else None

    def position(self) -> Floats:
        return np.array(self.observe()["state"] if isinstance(self._sensed, Mapping) else self._sensed, np.float32)

    def close(self) -> None:
        self._env.close()
