"""The operator's API. It is mounted at /admin, and imports no torch."""

from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, Header, Query, Request, Response
from fastapi.security import HTTPBearer

from baton_client.errors import Refusal
from baton_client.messages import Message, Name
from baton_fleet.coordinator import Coordinator
from baton_fleet.database import ACTOR, AuditEntry
from baton_fleet.replicas import Load
from baton_fleet.site import Applied, Site
from baton_service.api.access import operator_role
from baton_service.api.admin_predictors import predictor_routes
from baton_service.api.admin_robots import robot_routes
from baton_service.api.admin_schedules import IfMatch, require_served, schedule_routes
from baton_service.api.body_limit import takes_up_to
from baton_service.api.metrics import scrape
from baton_service.api.page import page_routes
from baton_service.api.problems import make_app
from baton_service.settings import FrontSettings

PREFIX = "/admin"
MAX_BODY_BYTES, MAX_SITE_BYTES = 64 * 1024, 8 * 2**20


class Fleet(Message):
    robots: int
    connected: int
    policies: list[Name]
    """Those that should be served, with the default first."""
    replicas: list[Load]


class AuditPage(Message):
    entries: list[AuditEntry]
    """Newest first."""
    next: str | None
    """The `before` of the next page."""


def admin_app(settings: FrontSettings, coordinator: Coordinator) -> FastAPI:
    def check_token(request: Request) -> None:
        if not (role := operator_role(request.headers, settings)):
            raise Refusal("unauthorized", "Authorization: expected `Bearer TOKEN`, with the admin token")
        if role == "reader" and request.method != "GET":
            raise Refusal("forbidden", "Authorization: expected the admin token, got the read-only one")

    async def require_operator(
        request: Request,
        actor: Annotated[str, Header(alias="From", max_length=100, description="A name for the audit trail.")] = "",
    ) -> None:
        check_token(request)
        ACTOR.set(actor)

    app, guard = (
        make_app("Baton admin", MAX_BODY_BYTES, check_token),
        [Depends(HTTPBearer(auto_error=False)), Depends(require_operator)],
    )
    for routes in (robot_routes, schedule_routes, _site_routes, predictor_routes):
        app.include_router(routes(settings, coordinator), prefix="/v1", dependencies=guard)

    @app.get("/metrics", dependencies=guard, response_class=Response, tags=["Site"])
    async def metrics() -> Response:
        """The same as /metrics, and there even while no policy has a replica."""
        return await scrape(coordinator, settings.names)

    app.include_router(page_routes())
    return app


def _site_routes(settings: FrontSettings, coordinator: Coordinator) -> APIRouter:
    routes = APIRouter(tags=["Site"])

    @routes.get("/fleet")
    async def show_fleet() -> Fleet:
        """Each replica's capacity, and the demand on it."""
        robots, present = await coordinator.records.count(), await coordinator.replicas.present()
        return Fleet(
            robots=robots, connected=len(present), policies=settings.names, replicas=await coordinator.replicas.loads()
        )

    @routes.get("/site", response_model=Site, response_model_exclude_unset=True)
    async def export_site(response: Response) -> object:
        """Every group, robot and schedule, and no key."""
        document, response.headers["ETag"] = await coordinator.sites.export()
        return document

    @routes.post("/site")
    @takes_up_to(MAX_SITE_BYTES)
    async def apply_site(site: Site, prune: bool = False, dry_run: bool = False, if_match: IfMatch = None) -> Applied:
        """All of it or none. What it does not list stays, or with `prune` is removed."""
        require_served(settings, *site.schedules())
        return await coordinator.sites.apply(site, prune=prune, dry_run=dry_run, if_match=if_match)

    @routes.get("/audit")
    async def audit_trail(
        before: Annotated[str | None, Query(pattern=r"^[1-9][0-9]{0,14}-[0-9]{1,9}$")] = None,
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    ) -> AuditPage:
        """About the last 100,000 admin writes."""
        entries = await coordinator.database.audit_trail(before, limit)
        return AuditPage(entries=entries, next=entries[-1].id if len(entries) == limit else None)

    return routes
