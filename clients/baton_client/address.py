"""Where the service is, and how a robot proves itself to it."""

from __future__ import annotations

import copy
import os
import ssl
from urllib.parse import urlsplit

from baton_client.errors import Refusal, describe

RATE_HEADER = "Baton-Control-Hz"
_SECURE = {"ws": False, "http": False, "wss": True, "https": True}


class Address:
    def __init__(
        self,
        url: str,
        key: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        rate: float | str | None = None,
    ) -> None:
        """`rate` is a real-time robot's control rate, or `policy` for the policy's. The service keeps room for it."""
        try:
            parts = urlsplit(url.strip())
            secure = _SECURE[parts.scheme]
            if not parts.hostname or parts.port == 0:
                raise ValueError
        except (KeyError, ValueError, AttributeError):
            raise Refusal.invalid("url", "ws://, wss://, http:// or https:// and a host", describe(url)) from None
        self.socket_url = parts._replace(scheme="wss" if secure else "ws").geturl()
        prefix = parts.path.partition("/v1/policies/")[0].rstrip("/")
        self.http_url = f"{'https' if secure else 'http'}://{parts.netloc}{prefix}"
        key = (key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise Refusal.invalid("key", "one line of ASCII", "other characters")
        self.headers = {"Authorization": f"Api-Key {key}"} if key else {}
        self.headers |= {RATE_HEADER: str(rate)} if rate else {}
        if ca_file and not secure:
            raise Refusal.invalid("url", "wss:// or https://, as ca_file is given", describe(url))
        try:
            self.tls = ssl.create_default_context(cafile=ca_file and os.path.expanduser(ca_file)) if secure else None
        except OSError as error:
            raise Refusal.invalid("ca_file", "a file of PEM certificates", f"{ca_file}: {error}") from error

    def of_policy(self, name: str) -> Address:
        other = copy.copy(self)
        other.socket_url = f"ws{self.http_url.removeprefix('http')}/v1/policies/{name}/stream"
        return other
