"""What an operator declares of an upstream server, since openpi's protocol describes nothing."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from baton_client.messages import ANY_CASE, Message, Offsets
from baton_client.observation import MAX_SIDE, MIN_SIDE
from baton_service.mapping import PresetName

Side = Annotated[int, Field(ge=MIN_SIDE, le=MAX_SIDE)]
Count = Annotated[int, Field(ge=1, le=4096)]


class UpstreamSettings(Message):
    url: str = Field(pattern=r"^wss?://\S+$")
    api_key: str | None = Field(default=None, pattern="^[!-~]+$", repr=False)
    """`$NAME` reads it from the environment."""
    model: str = Field(min_length=1)
    """Names the weights, in place of their hash. Predictors are valid for one name."""
    cameras: dict[str, tuple[Side, Side]] = Field(min_length=1)
    frame_offsets: Offsets = Field(default=[0])
    """With several, each camera's frames are stacked on a time axis."""
    state_offsets: Offsets = Field(default=[0])
    state_dim: Count
    action_dim: Count
    horizon: Count
    executed_steps: Count | None = None
    action_low: list[float] | None = None
    action_high: list[float] | None = None
    like: Annotated[PresetName | None, ANY_CASE] = None
    """The example of openpi's whose keys the server reads."""
    message: dict[str, JsonValue] = Field(default={})
    """What to send, besides the keys of `like`. With neither, it is a clean observation."""
    image_keys: dict[str, str] = Field(default={})
    """By camera, its key in the server's `images` map, where the names differ."""
    unused_image_keys: list[str] = Field(default=[])
    """The keys in SGLang's handshake that had no camera in training."""
    checkpoint: str | None = Field(default=None, min_length=1)
    """The directory or hub id of the LeRobot checkpoint that the server runs. Only its statistics are read."""
    normalization: Annotated[Literal["server", "baton"] | None, ANY_CASE] = None
    """The side that applies the statistics. None derives it from the handshake, or fails to start."""
    channels_first: bool | None = None
    leading_axes: int = Field(default=0, ge=0, le=2)
    """Of size 1, to give each array."""
    padded_action_dim: Count | None = None
    """The width of the server's actions, if it leaves the model's padding on."""
    connections: int = Field(default=4, ge=1, le=256)
    timeout_s: float = Field(default=10, gt=0, le=14)  # within what makes an engine count as hung

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.executed_steps or 0) > self.horizon:
            raise ValueError(f"upstream.executed_steps: expected at most {self.horizon}, got {self.executed_steps}")
        if (self.padded_action_dim or self.action_dim) < self.action_dim:
            expected = f"at least {self.action_dim}"
            raise ValueError(f"upstream.padded_action_dim: expected {expected}, got {self.padded_action_dim}")
        if unknown := sorted(self.image_keys.keys() - self.cameras.keys()):
            raise ValueError(f"upstream.image_keys: expected cameras of {list(self.cameras)}, got {unknown}")
        low, high = self.action_low or [], self.action_high or []
        if (low or high) and not (len(low) == len(high) == self.action_dim and all(map(float.__le__, low, high))):
            expected = f"{self.action_dim} numbers, none above its action_high"
            raise ValueError(f"upstream.action_low: expected {expected}, got {low} and {high}")
        return self
