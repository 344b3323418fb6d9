"""Serves the chat page."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, HTTPException, Response

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def page_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    contents = {
        file.name: (file.read_bytes(), kind)
        for file in (files("oploom.server") / "page").iterdir()
        if (kind := _TYPES.get(PurePath(file.name).suffix))
    }

    @router.api_route("/page/{name}", methods=["GET", "HEAD"])
    async def page_file(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404)
        content, kind = contents[name]
        return Response(content, headers=_HEADERS, media_type=kind)

    @router.api_route("/", methods=["GET", "HEAD"])
    async def page() -> Response:
        return await page_file("index.html")

    return router
