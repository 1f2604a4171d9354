"""Errors over HTTP, as problem+json."""

import math
from collections.abc import Callable, Mapping
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from redis.exceptions import RedisError
from starlette.exceptions import HTTPException

from baton_client.errors import STATUS_BY_CODE, Refusal, describe
from baton_service.api.body_limit import BodyLimit, BodyRejected
from baton_service.validation import explain


def redis_away(error: Exception) -> Refusal:
    return Refusal("unavailable", f"the coordinator is unavailable ({type(error).__name__})", retry_after_ms=1000)


class Problem(BaseModel):
    title: str
    status: int
    code: str
    detail: str
    retry_after_ms: int | None = None


_PROBLEM = {
    "description": "A problem.",
    "content": {"application/problem+json": {"schema": Problem.model_json_schema()}},
}


def make_app(
    title: str, max_body_bytes: int, authorize: Callable[[Request], object] | None = None, **options: Any
) -> FastAPI:
    """An application whose every error is a problem document."""
    options["responses"] = {"4XX": _PROBLEM, "5XX": _PROBLEM}
    app = FastAPI(title=title, version=version("baton-vla"), redoc_url=None, **options)
    app.add_middleware(BodyLimit, max_body_bytes, authorize)

    @app.exception_handler(Refusal)
    async def refused(_: Request, refusal: Refusal) -> JSONResponse:
        retry = {"Retry-After": str(math.ceil(refusal.retry_after_ms / 1000))} if refusal.retry_after_ms else {}
        return _problem(STATUS_BY_CODE[refusal.code], refusal.to_wire(), retry)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> JSONResponse:
        detail = explain(error.errors())
        if isinstance(error.body, bytes):
            detail = f"Content-Type: expected application/json, got {describe(request.headers.get('content-type'))}"
        return await refused(request, Refusal("invalid", detail))

    @app.exception_handler(RedisError)
    async def unavailable(request: Request, error: RedisError) -> JSONResponse:
        return await refused(request, redis_away(error))

    @app.exception_handler(BodyRejected)
    async def reject_body(request: Request, error: BodyRejected) -> JSONResponse:
        return await refused(request, error.refusal)

    @app.exception_handler(HTTPException)
    async def unrouted(_: Request, error: HTTPException) -> JSONResponse:
        code = "not_found" if error.status_code == STATUS_BY_CODE["not_found"] else "invalid"
        return _problem(error.status_code, {"code": code, "detail": error.detail}, error.headers)

    return app


def _problem(status: int, fields: dict[str, Any], headers: Mapping[str, str] | None) -> JSONResponse:
    body = {"title": HTTPStatus(status).phrase, "status": status, **fields}
    return JSONResponse(body, status, headers, media_type="application/problem+json")
