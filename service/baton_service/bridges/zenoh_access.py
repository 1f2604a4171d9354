"""Where the LeRobot bridge listens, and who may reach it."""

import json
from ipaddress import IPv4Address

import zenoh

from baton_service.bridges.settings import LeRobotBridgeSettings
from baton_service.errors import SetupError

_MOST_BYTES = 32 * 2**20  # LeRobot's own limit


def listen(host: IPv4Address, settings: LeRobotBridgeSettings) -> zenoh.Session:
    """Raises SetupError rather than let strangers in."""
    try:
        config = zenoh.Config.from_file(settings.zenoh_config) if settings.zenoh_config else zenoh.Config()
    except zenoh.ZError as error:
        raise SetupError(f"bridges.lerobot.zenoh_config: cannot read {settings.zenoh_config}: {error}") from error
    tls, passwords = (json.loads(config.get_json(part)) for part in ("transport/link/tls", "transport/auth/usrpwd"))
    has_tls = any(value for name, value in tls.items() if name.startswith("listen_certificate"))
    # Without an authority of its own, it would take any certificate that a public one has signed.
    is_mutual = has_tls and tls["enable_mtls"] and any(v for name, v in tls.items() if name.startswith("root_ca"))
    if not (host.is_loopback or is_mutual or passwords["dictionary_file"]):
        raise SetupError(
            f"bridges.lerobot.zenoh_config: expected passwords or mutual TLS, as LeRobot's client sends no key and "
            f"{host} is not loopback; or set bridges.lerobot.host to 127.0.0.1"
        )
    fixed = {
        "mode": "peer",
        "listen/endpoints": [f"{'tls' if has_tls else 'tcp'}/{host}:{settings.port}"],
        "connect/endpoints": [],
        "scouting/multicast/enabled": False,
        "scouting/gossip/enabled": False,
        "transport/shared_memory/enabled": False,
        "transport/link/rx/max_message_size": _MOST_BYTES,
    }
    for name, value in fixed.items():
        config.insert_json5(name, json.dumps(value))
    try:
        return zenoh.open(config)
    except zenoh.ZError as error:
        raise SetupError(f"bridges.lerobot: cannot listen on {host}:{settings.port} ({error})") from error
