"""How a bridge calls the service."""

from collections.abc import Mapping
from typing import Any

from baton_client.address import Address
from baton_client.link import Link
from baton_client.wire import Floats

_GRACE_S = 0.5  # for the service's own refusal to come first, as it says why


async def open_link(url: str, policy: str, key: str | None, rate: str | None = None) -> Link:
    """To that policy, or to the one that the key's robot is pinned to. Raises Refusal."""
    home = Address(url, key, rate=rate)
    link = Link(home.of_policy(policy))
    await link.open()
    if (pin := link.connection.schedule.policy) and pin != policy:
        await link.close()
        link = Link(home.of_policy(pin))
        await link.open()
    return link


async def call(link: Link, observation: Mapping[str, Any], options: Mapping[str, Any], timeout_s: float) -> Floats:
    """These clients stop at any error, so a call waits for budget and room while it can."""
    patient = {**options, "patient": True, "deadline_ms": timeout_s * 1000}
    actions: Floats = (await link.call(observation, patient, timeout_s + _GRACE_S))["actions"]
    return actions
