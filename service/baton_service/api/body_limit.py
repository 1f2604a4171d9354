"""Limits who may send a request body, its size and its duration.

FastAPI's own size option is newer than the FastAPI that vLLM allows.
"""

import asyncio
import time
from collections.abc import Callable

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton_client.errors import STATUS_BY_CODE, Refusal

_BODY_TIMEOUT_S = 30.0
_MIN_BYTES_PER_S = 100_000  # what has arrived extends the timeout at this rate


def takes_up_to[Endpoint](most_bytes: int) -> Callable[[Endpoint], Endpoint]:
    """Gives a route a limit of its own."""

    def mark(endpoint: Endpoint) -> Endpoint:
        vars(endpoint)["most_bytes"] = most_bytes
        return endpoint

    return mark


class BodyRejected(HTTPException):
    """FastAPI turns any other exception that is raised while it reads a body into a 400."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(STATUS_BY_CODE[refusal.code], refusal.detail)
        self.refusal = refusal


class BodyLimit:
    def __init__(self, app: ASGIApp, most_bytes: int, authorize: Callable[[Request], object] | None) -> None:
        """`authorize` raises Refusal for a request whose body must not be read. FastAPI's dependencies run after."""
        self._app, self._most_bytes, self._authorize = app, most_bytes, authorize

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received_bytes, is_complete, start_time = 0, False, time.monotonic()

        async def receive_body() -> Message:
            nonlocal received_bytes, is_complete
            request, limit = Request(scope), getattr(scope.get("endpoint"), "most_bytes", self._most_bytes)
            if self._authorize and request.method not in ("GET", "HEAD"):
                self._authorize(request)
            if (declared := int(request.headers.get("content-length", 0))) <= limit:
                timeout_s = _BODY_TIMEOUT_S + received_bytes / _MIN_BYTES_PER_S
                try:
                    async with asyncio.timeout(start_time + timeout_s - time.monotonic()):
                        message = await receive()
                except TimeoutError:
                    expected = f"all of it within {timeout_s:.0f} s"
                    raise Refusal.invalid("body", expected, f"{received_bytes} bytes") from None
                is_complete = not message.get("more_body")
                if (received_bytes := received_bytes + len(message.get("body", b""))) <= limit:
                    return message
            raise Refusal("too_large", f"body: expected at most {limit} bytes, got {declared or 'more'}")

        async def receive_limited() -> Message:
            try:  # after the body, `receive` waits for a disconnect
                return await (receive() if is_complete else receive_body())
            except Refusal as refusal:
                raise BodyRejected(refusal) from None

        await self._app(scope, receive_limited if scope["type"] == "http" else receive, send)
