"""The server's routes, error handlers and authentication."""

from __future__ import annotations

import secrets
import time
from typing import Any

import prometheus_client
import pydantic_core
from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from trtllm_dyndraft import __version__
from trtllm_dyndraft.config.sampling import SamplingParams
from trtllm_dyndraft.serve.completions import REQUEST_TYPES, CompletionHandler
from trtllm_dyndraft.serve.engine_client import EngineClient
from trtllm_dyndraft.serve.errors import ApiError
from trtllm_dyndraft.serve.metrics import ServerMetrics
from trtllm_dyndraft.serve.request_id import RequestIdMiddleware
from trtllm_dyndraft.serve.settings import ServerSettings

HEALTH_PROBE_CAPACITY = 4
"""Capacity beyond a full queue for health probes, so that load does not fail them."""


def build_app(engine: EngineClient, metrics: ServerMetrics, settings: ServerSettings) -> ASGIApp:
    handler = CompletionHandler(engine, metrics, settings)
    app = FastAPI(
        openapi_url=None,
        routes=[Route(path, handler, methods=["POST"]) for path in REQUEST_TYPES],
    )
    if settings.api_key is not None:
        app.add_middleware(ApiKeyMiddleware, api_key=settings.api_key)
    model_card = {
        "id": settings.served_model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "trtllm_dyndraft",
        "max_model_len": engine.info.max_seq_len,
    }

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [model_card]}

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> dict[str, Any]:
        if name != settings.served_model_name:
            raise ApiError(f"model {name!r} does not exist: see /v1/models", "model", 404)
        return model_card

    @app.get("/version")
    async def get_version() -> dict[str, str]:
        return {"version": __version__}

    @app.get("/health")
    async def check_health() -> Response:
        engine.check_alive()
        return Response()

    @app.get("/health_generate")
    async def check_generation() -> Response:
        with engine.admit_request(
            1, is_streamed=False, extra_capacity=HEALTH_PROBE_CAPACITY
        ) as collector:
            engine.submit_request(collector, [[0]], SamplingParams(max_tokens=1))
            await collector.take_deltas()
        return Response()

    @app.get("/metrics")
    async def get_iteration_stats() -> Response:
        body = pydantic_core.to_json(metrics.take_iteration_stats(), inf_nan_mode="null")
        return Response(body, media_type="application/json")

    @app.get("/prometheus/metrics")
    async def get_prometheus_metrics() -> Response:
        return Response(
            metrics.export_prometheus_text(), media_type=prometheus_client.CONTENT_TYPE_LATEST
        )

    async def handle_error(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            route = f"{request.method} {request.url.path}"
            error = ApiError(f"{error.detail}: {route}", status=error.status_code)
        elif not isinstance(error, ApiError):
            error = ApiError("internal error: see the server's log", status=500)
        metrics.observe_error(error.status)
        return error.to_response()

    for error_type in (ApiError, HTTPException, Exception):
        app.add_exception_handler(error_type, handle_error)
    return RequestIdMiddleware(app)  # Outermost, so that a 500 has the header too.


class ApiKeyMiddleware:
    """Requires `Authorization: Bearer KEY` on every route except /health."""

    def __init__(self, app: ASGIApp, api_key: str) -> None:
        self._app = app
        self._api_key = api_key.strip().encode()  # HTTP strips header values too.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health" or self._has_valid_key(scope):
            await self._app(scope, receive, send)
        else:
            error = ApiError("the API key is missing or invalid", status=401)
            await error.to_response()(scope, receive, send)

    def _has_valid_key(self, scope: Scope) -> bool:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        is_equal = secrets.compare_digest(key.encode("latin-1").strip(), self._api_key)
        return is_equal and scheme.lower() == "bearer"
