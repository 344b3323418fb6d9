"""Who may call the server."""

import secrets
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from oploom.protocols import Failure
from oploom.server.addresses import is_loopback, split
from oploom.server.bodies import error_response
from oploom.server.settings import Settings

Check = Callable[[Settings, str, Headers], Failure | None]


class Guard:
    """Middleware that lets a request pass only if `check` finds nothing against it."""

    def __init__(self, app: ASGIApp, check: Check, settings: Settings) -> None:
        self._app, self._check, self._settings = app, check, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        failure = self._check(self._settings, scope["path"], Headers(scope=scope))
        app = self._app if failure is None else error_response(failure, scope["path"])
        await app(scope, receive, send)


def check_site(settings: Settings, path: str, headers: Headers) -> Failure | None:
    """Any page in the user's browser can reach loopback, directly or by rebinding its own name."""
    host, origin = headers.get("host", "").lower(), headers.get("origin")
    name, port = split(host)
    if settings.hosts is not None and not is_loopback(name) and name not in settings.hosts:
        return Failure(403, f"The Host {host[:100]!r} is not allowed. See --allow-host.")
    if origin is None or origin in settings.origins or "*" in settings.origins:
        return None
    site = origin.partition("://")[2]
    site_name, site_port = split(site)
    is_alias = is_loopback(site_name) and is_loopback(name) and site_port == port
    if site and (site == host or is_alias):
        return None
    return Failure(403, f"The Origin {origin[:100]!r} is not allowed. See --allow-origin.")


def check_key(settings: Settings, path: str, headers: Headers) -> Failure | None:
    if settings.api_key is None or path in ("/", "/health") or path.startswith("/page/"):
        return None
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offers = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    key = settings.api_key.encode()
    if any(secrets.compare_digest(offer.encode("latin-1"), key) for offer in offers):
        return None
    message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
    return Failure(401, message, code="invalid_api_key")
