"""Who may call: robots by key, operators by token, and programs on this machine when bound to loopback."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from baton_client.errors import Refusal, describe
from baton_fleet.robots import Identity
from baton_service.api.roster import Roster
from baton_service.settings import FrontSettings

_PROXY_HEADER_PREFIXES = ("forwarded", "x-forwarded-", "x-real-ip", "via", "cf-connecting-ip", "true-client-ip")


async def identify_robot(headers: Headers, settings: FrontSettings, roster: Roster) -> Identity | None:
    """None is a keyless robot."""
    if key := _credential(headers, "api-key"):
        return await roster.authenticate(key)
    if is_local(headers, settings):
        return None
    raise Refusal("unauthorized", "Authorization: expected `Api-Key KEY`, with a key from POST /admin/v1/robots")


def is_local(headers: Headers, settings: FrontSettings) -> bool:
    """Whether this is a program on this machine, which needs no key."""
    is_direct = not any(name == "authorization" or name.startswith(_PROXY_HEADER_PREFIXES) for name in headers)
    return is_direct and settings.host.is_loopback and not _from_another_site(headers)


def operator_role(headers: Headers, settings: FrontSettings) -> str | None:
    sent = _credential(headers, "bearer").encode()
    for role, token in (("admin", settings.admin_token), ("reader", settings.read_token)):
        if token and secrets.compare_digest(sent, token.encode()):
            return role
    return None


def require_policy(asked: str | None, served: str, settings: FrontSettings) -> None:
    """None asks for the one that is served at this address."""
    if asked != served and asked in settings.names:
        raise Refusal("unavailable", f"no replica of {asked!r} is ready", retry_after_ms=1000)
    if asked not in (None, served):
        expected = " or ".join(map(repr, settings.names))
        raise Refusal("not_found", f"policy: expected {expected}, got {describe(asked)}")


def require_pin(robot: Identity | None, served: str) -> None:
    if robot and (pinned := robot.schedule.policy) not in (None, served):
        raise Refusal("conflict", f"this robot is pinned to the policy {pinned!r}; call /v1/policies/{pinned}")


def _credential(headers: Headers, scheme: str) -> str:
    sent_scheme, _, credential = headers.get("authorization", "").partition(" ")
    return credential.strip() if sent_scheme.lower() == scheme else ""


def _from_another_site(headers: Headers) -> bool:
    """A web page can reach loopback through its visitor's browser, directly or by rebinding its own name."""
    host = headers.get("host", "")
    try:
        name = urlsplit(f"//{host}").hostname or ""
        local = name == "localhost" or not ipaddress.ip_address(name).is_global
    except ValueError:
        return True
    return not local or headers.get("origin", host).split("://")[-1] != host
