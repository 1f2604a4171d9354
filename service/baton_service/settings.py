"""What an operator can set. Imports nothing heavy."""

import os
from abc import abstractmethod
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from baton_client.messages import ANY_CASE, MAX_GUIDANCE, ActionType, Guidance, Message, Name
from baton_service.bridges.settings import Bridges, Host, Port
from baton_service.errors import SetupError
from baton_service.mapping import KeyMapping, short_for
from baton_service.site_settings import SiteSettings
from baton_service.upstream.settings import Count, Side, UpstreamSettings

Precision = Literal["fp32", "bf16", "fp8", "int8"]
_OF_CHECKPOINTS = (
    *("embodiment", "statistics", "cameras", "optional_cameras", "camera_size", "backbone"),
    *("guidance", "guidance_layers", "steps"),
)


def _cpu_threads() -> int:
    """Leaves a core for the sockets, Ray and Redis: a compute thread that loses its core stalls all the others."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores - 1, 8))


class PolicySettings(Message):
    checkpoint: Annotated[str, AfterValidator(os.path.expanduser)] = ""
    """A folder, a hub id, or `random:` and a family."""
    upstream: UpstreamSettings | None = None
    """In place of a checkpoint."""
    backbone: str | None = Field(default=None, pattern=r"^https?://\S+$")
    """A vLLM server that runs GR00T's backbone."""
    mapping: Annotated[KeyMapping, short_for("like")] = KeyMapping()
    """For callers other than our own client."""
    name: Name = "default"
    embodiment: str | None = None
    """GR00T's tag, where an NVIDIA folder holds several."""
    statistics: str | None = None
    """The group, where a checkpoint holds the statistics of several datasets."""
    cameras: dict[str, str] = Field(default={})
    """From the name that robots use to the checkpoint's."""
    optional_cameras: list[str] = Field(default=[])
    camera_size: tuple[Side, Side] | None = None
    """The (height, width) of training frames, where the checkpoint does not record it."""
    guidance: Guidance | None = None
    """None is the family's default."""
    max_guidance: Guidance = MAX_GUIDANCE
    """The most that a call may ask for."""
    guidance_layers: list[int] | None = Field(default=None, min_length=1)
    steps: int | None = Field(default=None, ge=1, le=100)
    executed_steps: Count | None = None
    """The number of a chunk's actions that a robot executes before its next decision. None is the checkpoint's."""
    device: Annotated[Literal["auto", "cpu", "cuda"], ANY_CASE] = "auto"
    precision: Annotated[Literal["auto"] | Precision, ANY_CASE] = "auto"
    """`auto` is bf16 on a GPU and fp32 on a CPU."""
    max_batch: int = Field(default=32, ge=1, le=256)
    threads: int = Field(default_factory=_cpu_threads, ge=1)
    compile: bool = True
    control_hz: float | None = Field(default=None, gt=0)
    joint_names: list[str] | None = None
    state_names: list[str] | None = None
    state_parts: dict[str, Count] = Field(default={})
    """The sizes of the state's named parts, in order, where the checkpoint does not record them."""
    action_parts: dict[str, Count] = Field(default={})
    action_type: ActionType | None = None
    replicas: int | None = Field(default=None, ge=1)
    """None is the service's."""
    max_replicas: int | None = Field(default=None, ge=1)
    """If it is more, replicas are added and removed by load."""
    gpu_share: float = Field(default=1, ge=0.01, le=1)
    """Of a GPU, that a replica reserves. Replicas that share one also share its time and memory."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.checkpoint) == bool(self.upstream):
            got = "both" if self.upstream else "neither"
            raise ValueError(f"policies.{self.name}: expected a checkpoint or an upstream, got {got}")
        if self.upstream and (misplaced := [field for field in _OF_CHECKPOINTS if getattr(self, field)]):
            raise ValueError(
                f"policies.{self.name}.{misplaced[0]}: expected none, as an upstream server runs the model"
            )
        return self

    @property
    def may_use_gpu(self) -> bool:
        return self.device != "cpu" and not self.upstream

    def get_executed_steps(self, default: int, horizon: int) -> int:
        """Return `executed_steps`, or `default` if it is unset. Raises SetupError if it exceeds `horizon`."""
        if (executed_steps := self.executed_steps or default) > horizon:
            raise SetupError(f"executed_steps: expected at most the policy's horizon, {horizon}, got {executed_steps}")
        return executed_steps

    def declared(self, state_dim: int, action_dim: int) -> dict[str, Any]:
        """What robots are told on the operator's word. Raises SetupError if it does not fit these sizes."""
        for field, size in (("joint_names", action_dim), ("state_names", state_dim)):
            if (names := getattr(self, field)) is not None and not len(names) == len(set(names)) == size:
                raise SetupError(f"{field}: expected {size} different names, got {names}")
        parts = {field: getattr(self, field) for field in ("state_parts", "action_parts") if getattr(self, field)}
        for field, size in (("action_parts", action_dim), ("state_parts", state_dim)):
            if field in parts and sum(parts[field].values()) != size:
                raise SetupError(f"{field}: expected sizes that add up to {size}, got {parts[field]}")
        return self.model_dump(include={"name", "control_hz", "joint_names", "state_names", "action_type"}) | parts


class FrontSettings(SiteSettings):
    """What every replica needs, whichever policy it serves."""

    bridges: Bridges = Bridges()
    host: Host = IPv4Address("127.0.0.1")
    port: Port = 8000
    redis: str | None = Field(default=None, pattern="^(rediss?|unix)://", repr=False)
    """None starts a private server."""
    redis_password: str | None = Field(default=None, repr=False)
    """For one that would not fit in the URL."""
    log_file: Path | None = None
    log_level: Annotated[Literal["debug", "info", "warning", "error"], ANY_CASE] = "info"

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """Of the policies, with the default first."""

    @property
    def shared_key(self) -> str | None:
        """That of the LeRobot bridge, which calls for many robots."""
        return self.bridges.lerobot.key if self.bridges.lerobot else None

    @property
    def url(self) -> str:
        return f"http://{'127.0.0.1' if self.host.is_unspecified else self.host}:{self.port}"


class ServiceSettings(FrontSettings):
    """A whole service on one machine."""

    policy: PolicySettings
    """The default."""
    other_policies: list[PolicySettings] = Field(default=[])
    replicas: int = Field(default=1, ge=1)
    scale_up_after_s: float = Field(default=10, ge=0)
    scale_down_after_s: float = Field(default=600, ge=0)

    @model_validator(mode="after")
    def _scalable(self) -> Self:
        for policy in self.policies:
            if (bounds := self.replicas_of(policy))[1] < bounds[0]:
                raise ValueError(f"policies.{policy.name}.max_replicas: expected at least {bounds[0]}, got {bounds[1]}")
        return self

    @model_validator(mode="after")
    def _bridgeable(self) -> Self:
        policies = {policy.name: policy for policy in self.policies}
        for name, bridge in self.bridges.enabled().items():
            if bridge.policy not in (None, *policies):
                raise ValueError(f"bridges.{name}.policy: expected one of {list(policies)}, got {bridge.policy!r}")
        if lerobot := self.bridges.lerobot:
            policy = policies[lerobot.policy or self.policy.name]
            for field in ("control_hz", "joint_names", "state_names"):
                if getattr(policy, field) is None:
                    raise ValueError(f"policies.{policy.name}.{field}: LeRobot's client expects a value, got nothing")
        return self

    @property
    def policies(self) -> list[PolicySettings]:
        return [self.policy, *self.other_policies]

    def replicas_of(self, policy: PolicySettings) -> tuple[int, int]:
        """The least and the most."""
        least = policy.replicas or self.replicas
        return least, policy.max_replicas or least

    @property
    def names(self) -> list[str]:
        return [policy.name for policy in self.policies]
