"""The routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import cache
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from oploom.errors import OploomError
from oploom.protocols import PROTOCOLS, Failure, limits, tokens
from oploom.protocols.fields import Body
from oploom.protocols.messages import MessagesBody
from oploom.protocols.wire import Json
from oploom.server.access import Guard, check_key, check_site
from oploom.server.bodies import error_response, json_response, read_body
from oploom.server.journal import Journal
from oploom.server.metrics import Metrics
from oploom.server.page_files import page_routes
from oploom.server.service import Answer, Service
from oploom.server.settings import Settings

Endpoint = Callable[[Request], Awaitable[Response]]

_TOKEN_ROUTES: dict[str, tuple[type[Body], Callable[..., Json]]] = {
    "/v1/messages/count_tokens": (MessagesBody, tokens.count_tokens),
    "/tokenize": (tokens.TokenizeBody, tokens.tokenize),
    "/detokenize": (tokens.DetokenizeBody, tokens.detokenize),
}
_SCHEMAS = "#/components/schemas/{model}"


def create_app(service: Service, settings: Settings) -> FastAPI:
    metrics = Metrics(service.model.stats) if settings.metrics else None
    cors: Json = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
    app = FastAPI(
        # These two pages load scripts from the internet.
        docs_url=None,
        redoc_url=None,
        middleware=[
            Middleware(Journal, metrics),
            Middleware(Guard, check_site, settings),
            # A browser's preflight carries no key.
            Middleware(CORSMiddleware, allow_origins=settings.origins, **cors),
            Middleware(Guard, check_key, settings),
        ],
        exception_handlers=dict.fromkeys([OploomError, HTTPException, Exception], _refuse),
    )
    _add_posts(app, service)
    _add_models(app, service)
    app.include_router(page_routes())

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        service.check_engine()
        return json_response({"status": "ok"})

    if metrics:

        @app.get("/metrics")
        async def read_metrics() -> Response:
            return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _add_posts(app: FastAPI, service: Service) -> None:
    """The routes read raw bodies, for the protocols to check, so their schemas are added here."""
    bodies: set[type[Body]] = set()

    def add(url: str, body: type[Body], endpoint: Endpoint) -> None:
        bodies.add(body)
        content = {"application/json": {"schema": {"$ref": _SCHEMAS.format(model=body.__name__)}}}
        extra = {"requestBody": {"required": True, "content": content}}
        app.post(url, summary=url, openapi_extra=extra)(endpoint)

    @cache
    def openapi() -> dict[str, Any]:
        spec = get_openapi(title="oploom", version=version("oploom"), routes=app.routes)
        _, schemas = models_json_schema(
            [(body, "validation") for body in bodies], ref_template=_SCHEMAS
        )
        spec.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        return spec

    for url, protocol in PROTOCOLS.items():
        add(url, protocol.body_type, _replying(service, url))
    for url, (body, handle) in _TOKEN_ROUTES.items():
        add(url, body, _tokenizing(service, body, handle))
    app.openapi = openapi  # type: ignore[method-assign]


def _replying(service: Service, url: str) -> Endpoint:
    async def reply(request: Request) -> Response:
        return Answer(service, url, await read_body(request, limits.BODY_BYTES))

    return reply


def _tokenizing(service: Service, body: type[Body], handle: Callable[..., Json]) -> Endpoint:
    async def tokenize(request: Request) -> Response:
        raw = await read_body(request, limits.COUNTED_BODY_BYTES)
        return json_response(
            await asyncio.to_thread(lambda: handle(body.parse(raw), service.model))
        )

    return tokenize


def _add_models(app: FastAPI, service: Service) -> None:
    name, context, now = service.model.name, service.model.context, int(time.time())
    # OpenAI's and Anthropic's clients ask at the same address, so it has the fields of both.
    card = {
        "id": name,
        "object": "model",
        "created": now,
        "owned_by": "oploom",
        "max_model_len": context,
        "type": "model",
        "display_name": name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now)),
        "lifecycle": "active",
        "max_input_tokens": context,
    }

    @app.get("/v1/models")
    async def list_models() -> Response:
        page = {"has_more": False, "first_id": name, "last_id": name}
        return json_response({"object": "list", "data": [card], **page})

    @app.get("/v1/models/{any_name:path}")
    async def get_model(any_name: str) -> Response:
        return json_response(card)


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    match error:
        case OploomError():
            return error_response(Failure.of(error), path)
        case HTTPException():
            message = f"{error.detail}: {request.method} {path[:100]}"
            response = error_response(Failure(error.status_code, message), path)
            response.headers.update(error.headers or {})
            return response
    return error_response(Failure(500, "The server failed. Its log has the cause."), path)
