"""Starts a bridge by its name in the settings. Each loads only its own libraries."""

from typing import Protocol

from baton_service.settings import FrontSettings


class Bridge(Protocol):
    async def run(self) -> None: ...


def open_bridge(settings: FrontSettings, name: str) -> Bridge:
    """Raises SetupError if it cannot listen, or could only do so unsafely."""
    if name == "groot" and settings.bridges.groot:
        from baton_service.bridges.groot import GrootBridge

        return GrootBridge(settings, settings.bridges.groot)
    if name == "lerobot" and settings.bridges.lerobot:
        from baton_service.bridges.lerobot import LeRobotBridge

        return LeRobotBridge(settings, settings.bridges.lerobot)
    raise KeyError(name)
