"""Reaches a running service's admin API."""

import getpass
import ipaddress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer

from baton_cli.options import given

if TYPE_CHECKING:
    from baton_client import PolicySpec

_PANEL = "Service"
Url = Annotated[str, typer.Option(envvar="BATON_URL", help="The service's address.", rich_help_panel=_PANEL)]
DataDir = Annotated[
    Path | None,
    typer.Option(help="Where its admin token is, unless BATON_ADMIN_TOKEN is set.", rich_help_panel=_PANEL),
]
LOCAL_URL = "http://127.0.0.1:8000"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Admin:
    def __init__(self, url: str, data_dir: Path | None) -> None:
        import httpx

        from baton_client.address import Address
        from baton_service.errors import SetupError
        from baton_service.site_settings import TOKEN_FILE, SiteSettings

        site, address = SiteSettings(**given(data_dir=data_dir)), Address(url)
        file = site.data_dir.expanduser() / TOKEN_FILE
        has_token = bool(site.admin_token or site.read_token)
        if not (has_token or "data_dir" in site.model_fields_set or _is_loopback(httpx.URL(address.http_url).host)):
            raise SetupError(
                f"no admin token for {address.http_url}: the default one is sent only to a loopback address. "
                f"Set BATON_ADMIN_TOKEN, or --data-dir to the directory of that service's {TOKEN_FILE}"
            )
        try:
            token = site.admin_token or site.read_token or file.read_text().strip()
        except OSError as error:
            raise SetupError(
                f"no admin token: set BATON_ADMIN_TOKEN, or --data-dir to the folder of {TOKEN_FILE}"
            ) from error
        self._url, headers = (
            address.http_url,
            {"Authorization": f"Bearer {token}", "From": quote(getpass.getuser())[:100]},
        )
        self._http = httpx.Client(headers=headers, timeout=120, trust_env=False, verify=address.tls or False)

    def request(self, method: str, path: str, **options: Any) -> Any:
        """`path` is under /admin/v1, unless it starts with /v1. Returns the reply's JSON, or raises Refusal."""
        import httpx

        from baton_client import Refusal

        url = self._url + "/admin/v1" * (not path.startswith("/v1")) + path
        try:
            reply = self._http.request(method, url, **options)
            if reply.is_error and reply.headers.get("content-type") == "application/problem+json":
                raise Refusal.from_wire(reply.json())
            return reply.raise_for_status().json() if reply.content else None
        except (httpx.HTTPError, ValueError) as error:
            raise Refusal("unavailable", f"cannot use the service at {self._url}: {error}") from error

    def policy(self, name: str | None) -> "PolicySpec":
        """None is the default."""
        from baton_client import PolicySpec, Refusal

        served = {spec["name"]: spec for spec in self.request("GET", "/v1/policies")["policies"]}
        if name not in (None, *served):
            raise Refusal.invalid("policy", f"one of {list(served)}", repr(name))
        return PolicySpec.model_validate(served[name or next(iter(served))], extra="ignore")
