"""The admin API's routes for storing, publishing and rolling back predictors."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Request
from pydantic import Field

from baton_client.bundle import MAX_BUNDLE_BYTES
from baton_client.errors import PredictorError, Refusal
from baton_client.messages import Message, Name
from baton_fleet.coordinator import Coordinator
from baton_fleet.publications import Publication, StoredPredictor, in_use
from baton_service.api.body_limit import takes_up_to
from baton_service.settings import FrontSettings

HashStart = Annotated[str, Path(pattern="^[0-9a-f]{6,64}$", description="A bundle's SHA-256, or its start.")]
_BUNDLE_BODY = {
    "required": True,
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
}


class Audience(Message):
    robots: list[Name] | None = Field(default=None, min_length=1)
    """Null is every robot of the predictor's policy."""
    shadow: bool = False
    """Whether it only runs beside calls, and reports how far it disagrees."""


class Rollback(Message):
    number: int | None = Field(default=None, ge=1)
    """Null is the newest publication that stands."""


class Catalogue(Message):
    predictors: list[StoredPredictor]
    publications: list[Publication]
    in_use: list[str]
    """The hashes of those that some robot is assigned."""


def predictor_routes(settings: FrontSettings, coordinator: Coordinator) -> APIRouter:
    routes, predictors = APIRouter(prefix="/predictors", tags=["Predictors"]), coordinator.predictors

    @routes.get("")
    async def list_predictors() -> Catalogue:
        history = await predictors.publications()
        return Catalogue(predictors=await predictors.stored(), publications=history, in_use=sorted(in_use(history)))

    @routes.post("", status_code=201, openapi_extra={"requestBody": _BUNDLE_BODY})
    @takes_up_to(MAX_BUNDLE_BYTES)
    async def upload_predictor(request: Request, name: Annotated[str, Query(max_length=255)] = "") -> StoredPredictor:
        """Stores a bundle. No robot runs it until it is published."""
        return await predictors.add(await request.body(), name)

    @routes.post("/rollback")
    async def roll_back(rollback: Rollback = Rollback()) -> Publication:
        """Its robots return, at their next episode, to what they would have had without it."""
        return await predictors.roll_back(rollback.number)

    @routes.post("/{hash}/publish", status_code=201)
    async def publish(hash: HashStart, audience: Audience = Audience()) -> Publication:
        predictor = await predictors.find(hash)
        for robot in audience.robots or ():
            await coordinator.records.one(robot)
        misfits = []
        for policy in await coordinator.replicas.policies(settings.names):
            try:
                predictor.manifest.require(policy)
            except PredictorError as misfit:
                misfits.append(str(misfit))
            else:
                return await predictors.publish(predictor, audience.robots, shadow=audience.shadow)
        raise Refusal("conflict", "; ".join(misfits) or "no policy is being served yet")

    @routes.delete("/{hash}", status_code=204)
    async def remove_predictor(hash: HashStart) -> None:
        """Frees its memory, and rolls back its old publications. Refused while robots are assigned it."""
        await predictors.remove((await predictors.find(hash)).hash)

    return routes
