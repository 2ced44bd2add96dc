"""Gives every response an `X-Request-Id` header."""

from __future__ import annotations

import re
import uuid
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADER = b"x-request-id"
_VALID_ID = re.compile(rb"[A-Za-z0-9][\w.:/+=-]{0,127}")


class RequestIdMiddleware:
    """Returns the client's id if it is valid, and a new one otherwise."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = dict(scope["headers"]).get(_HEADER, b"")
        if not _VALID_ID.fullmatch(request_id):
            request_id = uuid.uuid4().hex.encode()

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (_HEADER, request_id)]
            return send(message)

        await self._app(scope, receive, send_with_id)
