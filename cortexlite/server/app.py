"""Builds the Litestar app from the routes and the web page's files, and puts the gate before it.

Litestar matches paths and serves the files. The API's bodies, streams and errors go through
`http/`, because each dialect has its own. `routes/__init__.py` says how to add a route.
"""

from importlib.resources import files
from typing import Any, NoReturn

from litestar import Litestar, Request, Response, get
from litestar.exceptions import MethodNotAllowedException, NotFoundException
from litestar.handlers import HTTPRouteHandler
from litestar.response import Redirect
from litestar.types import ASGIApp

from cortexlite.ipc.errors import NotFound, WrongMethod
from cortexlite.server.http.access import Access
from cortexlite.server.http.exchange import Exchange
from cortexlite.server.http.gate import Gate
from cortexlite.server.openapi import describe_api
from cortexlite.server.routes import ROUTES, dialect_of
from cortexlite.server.routes.table import Route
from cortexlite.server.service import Service

_PAGES = {"index.html": "/", "reference.html": "/docs"}
_MEDIA_TYPES = {
    "html": "text/html",
    "js": "text/javascript",
    "css": "text/css",
    "svg": "image/svg+xml",
}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data:; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "referrer-policy": "no-referrer",
    "x-dns-prefetch-control": "off",  # or a link that a model wrote would be looked up
    "cache-control": "no-cache",
}


class _App(Litestar):
    @staticmethod
    def _get_default_plugins(plugins: list[Any]) -> list[Any]:
        """Add no default plugins. We use none, and one imports Pydantic if it is installed."""
        return plugins


def create_app(service: Service, access: Access) -> Gate:
    page_files = {
        _PAGES.get(file.name, f"/static/{file.name}"): file
        for file in (files("cortexlite.server") / "web").iterdir()
        if file.name.rpartition(".")[2] in _MEDIA_TYPES
    }
    file_handlers = [
        _file_handler(path, file.name, file.read_bytes()) for path, file in page_files.items()
    ]
    app = _App(
        [*file_handlers, *map(_route_handler, ROUTES), _openapi],
        openapi_config=None,
        logging_config=None,
        exception_handlers={Exception: _raise_to_gate, 500: _raise_to_gate},
    )
    return Gate(app, service, access, dialect_of, public=frozenset([*page_files, "/docs/"]))


def _route_handler(route: Route) -> HTTPRouteHandler:
    async def handle(request: Request[Any, Any, Any]) -> ASGIApp:
        exchange: Exchange = request.scope["state"]["exchange"]
        parameters: dict[str, str | None] = {
            name: request.query_params.get(name) for name in route.query
        }
        if "id" in request.path_params:
            parameters["id"] = request.path_params["id"].removeprefix("/")
        body = [await exchange.read(route.body, form=route.form)] if route.body else []

        # Litestar runs a returned ASGI app as the response, which leaves the sending to us.
        async def answer(scope: Any, receive: Any, send: Any) -> None:
            if (reply := await route.handler(exchange, *body, **parameters)) is not None:
                await exchange.answer(reply)

        return answer

    # A client's base URL may or may not end in /v1.
    bare = route.path.removeprefix("/v1").replace("{id}", "{id:path}")
    return HTTPRouteHandler([bare, f"/v1{bare}"], http_method=route.method, status_code=200)(handle)


def _file_handler(path: str, name: str, content: bytes) -> HTTPRouteHandler:
    @get(path)
    async def send_file(request: Request[Any, Any, Any]) -> Response[bytes]:
        # The pages' links are relative, so they would break under /docs/.
        if path != "/" and request.scope["raw_path"].endswith(b"/"):
            return Redirect(f"../{path.rpartition('/')[2]}")
        media_type = _MEDIA_TYPES[name.rpartition(".")[2]]
        return Response(content, media_type=media_type, headers=_PAGE_HEADERS)

    return send_file


@get(["/openapi.json", "/v1/openapi.json"])
async def _openapi() -> dict[str, Any]:
    return describe_api()


def _raise_to_gate(request: Request[Any, Any, Any], error: Exception) -> NoReturn:
    """Keep Litestar from answering a failure. The gate answers it, in the path's dialect."""
    route = f"{request.method} {request.scope['path'][:200]!r}"
    if isinstance(error, NotFoundException):
        if request.scope["path"].startswith(("/v1/v1/", "/v1/api/")):
            raise NotFound(f"There is no route {route}. Give this client the address without /v1.")
        raise NotFound(f"There is no route {route}. /docs lists them.")
    if isinstance(error, MethodNotAllowedException):
        raise WrongMethod(f"There is no route {route}: that path takes another method.")
    raise error
