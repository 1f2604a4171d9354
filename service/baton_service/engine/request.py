from collections.abc import Sequence
from dataclasses import dataclass

from baton_client.wire import Floats, Pixels


@dataclass(frozen=True)
class Request:
    """Already validated: the engine trusts it."""

    images: Sequence[Pixels | None]
    """(any, any, 3) each: for each of the policy's `frame_offsets`, its cameras in order. None if left out."""
    state: Floats
    """Of the policy's `state_shape`."""
    prompt: str
    guidance: float = 0.0
    seed: int | None = None
    ahead: Floats | None = None
    """(steps, action_dim): what the robot means to do from this observation on, for the chunk to continue."""
    committed: int = 0
    """How many of those it will do, whatever the reply."""
