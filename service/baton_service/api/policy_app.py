"""One replica of a policy: its robots' sockets, its REST route and the probes."""

import asyncio
import contextlib
import re
import secrets
from typing import Any

import pydantic_core
from fastapi import APIRouter, Depends, FastAPI, Request, Response, WebSocket
from fastapi.responses import RedirectResponse, StreamingResponse
from redis.exceptions import RedisError
from starlette.requests import ClientDisconnect

from baton_client.errors import Refusal
from baton_client.messages import Digest, PolicySpec
from baton_client.wire import MAX_MESSAGE_BYTES, pack, unpack
from baton_fleet.coordinator import Coordinator
from baton_service.api.access import identify_robot, is_local, operator_role, require_pin, require_policy
from baton_service.api.calls import Calls
from baton_service.api.metrics import scrape
from baton_service.api.observations import MSGPACK, from_json
from baton_service.api.problems import make_app
from baton_service.api.replica import Replica
from baton_service.api.stream import Stream
from baton_service.engine.batcher import Batcher
from baton_service.mapping import KeyMapping
from baton_service.settings import FrontSettings

_PLAIN_ID = re.compile(r"[A-Za-z0-9._-]{1,64}")


def policy_app(
    settings: FrontSettings, batcher: Batcher, coordinator: Coordinator, mapping: KeyMapping, *, is_default: bool = True
) -> FastAPI:
    """Serve it on the event loop that `coordinator` was connected on. `app.state.replica` is its `Replica`.

    The default policy's is mounted at /, and any other's at /v1/policies/{name}.
    """
    replica = Replica(Calls(batcher, coordinator, mapping, settings.shared_key), coordinator)
    app = make_app("Baton", MAX_MESSAGE_BYTES, lifespan=lambda _: replica.running())
    app.state.replica, spec, calls = replica, replica.policy, APIRouter()

    @calls.websocket("/stream")
    async def stream(socket: WebSocket) -> None:
        await Stream(socket, replica).serve(settings)

    @calls.post("/act", openapi_extra=_ACT)
    async def act(request: Request) -> Response:
        """One observation in, one chunk out. The reply is msgpack if the request was, and otherwise JSON."""
        sent_id, robot = request.headers.get("x-request-id", ""), None  # Serve makes one if need be, and sends it back
        request_id = sent_id if _PLAIN_ID.fullmatch(sent_id) else secrets.token_hex(8)
        try:
            robot = await identify_robot(request.headers, settings, replica.roster)
            require_policy(request.path_params.get("name"), spec.name, settings)
            require_pin(robot, spec.name)
        except Refusal as refusal:
            replica.calls.witness.refused(robot, None, request_id, refusal)
            raise
        is_msgpack = "msgpack" in request.headers.get("content-type", "")

        async def read() -> Any:
            try:
                return (unpack if is_msgpack else from_json)(await request.body())
            except ClientDisconnect:
                raise Refusal.invalid("body", "all of it", "a part") from None

        with replica.admit_caller(robot, "rest") as caller:
            try:
                async with asyncio.TaskGroup() as tasks:  # a revoked key cancels the call
                    following = tasks.create_task(replica.follow_operator(caller))
                    reply = await replica.calls.answer(caller, request_id, read)
                    following.cancel()
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        if is_msgpack:
            return Response(pack(reply), media_type=MSGPACK)
        reply["actions"] = reply["actions"].tolist()
        return Response(pydantic_core.to_json(reply), media_type="application/json")

    if is_default:
        app.add_api_websocket_route("/", stream)
        app.include_router(calls, prefix="/v1/policies/{name}")
        app.include_router(_shared_routes(settings, replica, coordinator))
    else:
        app.include_router(calls)
    return app


def _shared_routes(settings: FrontSettings, replica: Replica, coordinator: Coordinator) -> APIRouter:
    routes, known = APIRouter(), {replica.policy.name: replica.policy}

    async def require_caller(request: Request) -> None:
        if not operator_role(request.headers, settings):
            await identify_robot(request.headers, settings, replica.roster)

    @routes.get("/v1/policies", dependencies=[Depends(require_caller)])
    async def policies() -> dict[str, list[PolicySpec]]:
        """The default comes first."""
        if others := settings.names[1:]:
            with contextlib.suppress(RedisError):
                known.update({policy.name: policy for policy in await coordinator.replicas.policies(others)})
        return {"policies": [known[name] for name in settings.names if name in known]}

    @routes.get("/v1/predictors/{hash}", dependencies=[Depends(require_caller)], response_class=StreamingResponse)
    async def predictor(hash: Digest) -> StreamingResponse:
        """A published bundle."""
        size = {"Content-Length": str((await coordinator.predictors.find(hash)).bytes)}
        return StreamingResponse(coordinator.predictors.read(hash), headers=size, media_type="application/octet-stream")

    @routes.get("/metrics", response_class=Response)
    async def metrics(request: Request) -> Response:
        """Of all policies and replicas. Beyond loopback it needs an operator's token."""
        if not (operator_role(request.headers, settings) or is_local(request.headers, settings)):
            raise Refusal("unauthorized", "Authorization: expected `Bearer TOKEN`, with the read-only or admin token")
        return await scrape(coordinator, settings.names)

    @routes.get("/ui", include_in_schema=False)
    async def fleet_page() -> Response:
        return RedirectResponse("admin/ui/")

    @routes.get("/healthz")
    @routes.get("/readyz")
    async def probe() -> dict[str, str]:
        """A replica starts to listen only once every shape is warm, and stays ready while Redis is away."""
        if replica.broken.is_set():
            raise Refusal("unavailable", "this replica's engine has hung or died")
        return {"status": "ok"}

    return routes


_ACT = {
    "parameters": [{"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}],
    "requestBody": {
        "required": True,
        "content": {
            "application/json": {
                "schema": {"type": "object", "required": ["images", "state", "prompt"]},
                "example": {
                    "images": {"scene": "<base64 JPEG or PNG>", "wrist": "<base64 JPEG or PNG>"},
                    "state": [0.0, 0.6, 0.2, 1.0],
                    "prompt": "open the drawer",
                    "baton": {"seed": 0},
                },
            },
            MSGPACK: {"schema": {"type": "string", "format": "binary"}},
        },
    },
}
