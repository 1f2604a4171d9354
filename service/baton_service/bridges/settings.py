"""What an operator can set of the bridges. Each is off until it is named."""

from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from baton_client.messages import Message, Name
from baton_service.upstream.settings import Count, Side

Host = Annotated[IPv4Address, BeforeValidator(lambda host: "127.0.0.1" if host == "localhost" else host)]
Port = Annotated[int, Field(ge=1, le=65535)]


class BridgeSettings(Message):
    host: Host | None = None
    """None is the service's."""
    port: Port
    policy: Name | None = None
    """None is the default."""


class GrootBridgeSettings(BridgeSettings):
    port: Port = 5555
    language_key: str | None = None
    """What `get_modality_config` names. None is the checkpoint's. A call may use any."""
    timeout_s: float = Field(default=14, gt=0, le=600)  # GR00T's client gives up after 15


class LeRobotBridgeSettings(BridgeSettings):
    port: Port = 7447
    semantics: str = Field(pattern=r"\S")
    """The robots' `--inference.semantics`."""
    deployment: Name | None = None
    """Their `--inference.deployment`. None is the policy's name."""
    key: str | None = Field(default=None, pattern="^[!-~]+$", repr=False)
    """All its robots call under this, and share its schedule and budget."""
    cameras: dict[str, tuple[Side, Side]] = Field(default={})
    """The (height, width) that the robots send, where that is not the size of training."""
    reply_steps: Count | None = None
    """The actions in a reply. None is the policy's `executed_steps`."""
    seed: int | None = Field(default=None, ge=0, lt=2**32)
    """The same noise for every call, to compare runs."""
    max_robots: Count = 256
    timeout_s: float = Field(default=30, gt=0, le=600)
    zenoh_config: Path | None = None
    """Beyond loopback, it must turn on passwords or mutual TLS."""


class Bridges(Message):
    groot: GrootBridgeSettings | None = None
    lerobot: LeRobotBridgeSettings | None = None

    def enabled(self) -> dict[str, BridgeSettings]:
        return {name: bridge for name, bridge in self if bridge}
