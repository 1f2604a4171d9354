"""What the service and a robot tell each other, besides observations and actions."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

MAX_GUIDANCE = 10.0
MAX_REPORTED = 64
MAX_OFFSET_COUNT = 16
MAX_HISTORY_TICKS = 128

ANY_CASE = BeforeValidator(lambda word: word.strip().lower() if isinstance(word, str) else word)

ActionType = Annotated[Literal["absolute", "delta", "velocity"], ANY_CASE]
Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Guidance = Annotated[float, Field(ge=0, le=MAX_GUIDANCE)]
# Names go into URLs, Redis keys and logs as they are.
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=64)]
Share = Annotated[float, Field(ge=0, le=1)]
Size = tuple[int, int]  # (height, width)
Source = Literal["remote", "local"]
_Count = Annotated[int, Field(ge=0, lt=2**31)]


def check_offsets(offsets: list[int]) -> list[int]:
    """Return `offsets`, or raise ValueError unless they are the tick offsets of an observation history."""
    is_ordered = offsets == sorted(set(offsets)) and offsets[-1:] == [0]
    if not is_ordered or len(offsets) > MAX_OFFSET_COUNT or offsets[0] < -MAX_HISTORY_TICKS:
        expected = f"at most {MAX_OFFSET_COUNT} increasing offsets, from -{MAX_HISTORY_TICKS} or later, that end with 0"
        raise ValueError(f"expected {expected}, got {offsets!r:.200}")
    return offsets


# A policy without history serializes as it did before these fields existed.
Offsets = Annotated[list[int], AfterValidator(check_offsets), Field(exclude_if=lambda offsets: offsets == [0])]


class Message(BaseModel):
    """Refuses unknown fields. A robot reads with `extra="ignore"`, so that a newer service can add some."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class Resize(Message):
    """How a policy first shrinks a frame. A robot can do that itself, and send less."""

    size: Size
    keep_aspect: bool
    """Whether the frame is fitted inside `size`, and not stretched to it."""
    filter: Literal["point-bilinear", "bilinear", "bicubic", "area"]
    """All but the first are antialiased."""


class PolicySpec(Message):
    """What a policy takes and gives. None stands for what neither the checkpoint nor the operator said."""

    name: str
    fingerprint: str
    """SHA-256 over the weights and statistics. A predictor is valid for one fingerprint."""
    cameras: dict[str, Size]
    """Name to the (height, width) that the policy was trained on."""
    optional_cameras: list[str] = []
    """Those of `cameras` that a robot may leave out."""
    fixed_aspect: bool = False
    """Whether frames must have their camera's aspect ratio. If not, any frame is fitted."""
    resize: dict[str, Resize] = {}
    """By camera."""
    frame_offsets: Offsets = [0]
    """The ticks, relative to the current one, of the frames that a call holds for each camera."""
    state_offsets: Offsets = [0]
    """The same for the state."""
    state_dim: int
    action_dim: int
    horizon: int
    executed_steps: int
    """How many of a chunk's actions a robot executes before its next decision."""
    action_low: list[float] | None
    action_high: list[float] | None
    control_hz: float | None
    joint_names: list[str] | None
    """The actions' names."""
    state_names: list[str] | None = None
    state_low: list[float] | None = None
    state_high: list[float] | None = None
    state_parts: dict[str, int] = {}
    """The sizes of the state's named parts, in order, where it has some."""
    action_parts: dict[str, int] = {}
    signed_gripper_index: int | None = None
    """The action that is -1 (open) or 1 (close), as LIBERO takes it, where the training data had 1 or 0."""
    language_key: str | None = None
    """The prompt's key in the training data, where the checkpoint records it."""
    action_type: ActionType | None
    guidance: float
    """ACG's λ for a call that names none."""
    max_guidance: float = MAX_GUIDANCE
    """The most that a call may ask for. 0 for a policy without ACG."""
    continuity: bool = False
    """Whether a call may send `committed` and `planned` actions."""
    notes: list[str] = []
    """What people should know of how it is served."""

    @property
    def past_offsets(self) -> list[int]:
        """The negative offsets of the frames and of the state, oldest first. Empty for a policy without history."""
        return sorted({*self.frame_offsets, *self.state_offsets} - {0})

    @property
    def state_shape(self) -> tuple[int, ...]:
        """The shape of a call's state."""
        return (len(self.state_offsets), self.state_dim) if len(self.state_offsets) > 1 else (self.state_dim,)


class Assignment(Message):
    """The published predictors that a robot should run, by the SHA-256 of their bundles."""

    acting: Digest | None = None
    shadow: Digest | None = None


class Outcome(Message):
    """How an episode went."""

    success: bool | None = None


class PredictorStatus(Assignment):
    """What a robot does run."""

    provider: str | None = Field(default=None, max_length=64)
    """ONNX Runtime's, for the acting predictor."""
    problem: str | None = Field(default=None, max_length=500)
    """Why it does not run what it was assigned."""


class Shadowing(Message):
    hash: Digest
    disagreements: list[Annotated[float, Field(ge=0, le=1e6)]] = Field(min_length=1, max_length=MAX_REPORTED)
    """For each call, the RMS difference of the two chunks, as a share of the actions' training range."""


class Tally(Message):
    """What a robot has done since it last said."""

    local_risks: list[Share] = Field(default=[], max_length=MAX_REPORTED)
    """The risk of each local decision, oldest first."""
    ticks: _Count = 0
    starved_ticks: _Count = 0


class Urgency(Message):
    """Times count from the call's arrival, so clocks need not agree."""

    deadline_ms: float | None = Field(default=None, gt=0, le=600_000)
    """The call is refused as soon as it cannot be answered by then."""
    due_ms: float | None = Field(default=None, gt=0, le=600_000)
    """When a moving robot runs out of actions. A later reply is still of use."""
    covered: bool = False
    """Whether its predictor stands in if this call is refused."""
    predicts: bool | None = None
    """Whether it has a predictor for this task, so that a higher local fraction would spare calls."""
    risk: Share | None = None


class Report(Tally):
    outcome: Outcome | None = None
    predictors: PredictorStatus | None = None
    shadowing: Shadowing | None = None


class CallOptions(Tally, Urgency):
    """An observation's optional `baton` map."""

    id: int | None = Field(default=None, ge=0, lt=2**63)
    """Comes back in the reply."""
    seed: int | None = Field(default=None, ge=0, lt=2**32)
    guidance: Guidance | None = None
    patient: bool | None = None
    """Whether to wait for budget, for room and for the robot's earlier call. None is true on a plain socket."""
    committed: Any = None
    """(steps, action_dim): what the robot will do from this observation on, whatever the reply. The chunk starts
    with these, and continues them."""
    planned: Any = None
    """(steps, action_dim): what it would do after those. The chunk leans towards these, less with each step."""
