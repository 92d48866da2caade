"""Builds the Litestar app from the route tables and the web page's files."""

from functools import cache
from importlib.resources import files
from typing import Any, NoReturn

from litestar import Litestar, Request, Response, get
from litestar.exceptions import MethodNotAllowedException, NotFoundException
from litestar.handlers import HTTPRouteHandler
from litestar.response import Redirect
from litestar.types import ASGIApp

from cortexlite.ipc.errors import NotFound, WrongMethod
from cortexlite.protocols.dialect import Dialect
from cortexlite.server.http.access import Access
from cortexlite.server.http.exchange import Exchange
from cortexlite.server.http.gate import Gate
from cortexlite.server.openapi import describe_api
from cortexlite.server.routes import anthropic, inference, models, ollama, operations, responses
from cortexlite.server.routes.table import Route
from cortexlite.server.service import Service

_TABLES = [
    inference.table,
    responses.table,
    anthropic.table,
    ollama.table,
    models.table,
    operations.table,
]
ROUTES = [route for table in _TABLES for route in table]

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
    "cache-control": "no-cache",
}


class _App(Litestar):
    @staticmethod
    def _get_default_plugins(plugins: list[Any]) -> list[Any]:
        """None is used, and Litestar would import Pydantic for one wherever that is installed."""
        return plugins


def create_app(service: Service, access: Access) -> Gate:
    page_files = {
        _PAGES.get(file.name, f"/static/{file.name}"): file
        for file in (files("cortexlite.server") / "web").iterdir()
        if file.name.rpartition(".")[2] in _MEDIA_TYPES
    }
    handlers = [
        _file_handler(path, file.name, file.read_bytes()) for path, file in page_files.items()
    ]
    reference = Route("GET", "/openapi.json", _openapi, None, None, (), _dialect_of("/"))
    handlers += map(_handler, [*ROUTES, reference])
    app = _App(
        handlers,
        openapi_config=None,
        logging_config=None,
        exception_handlers={Exception: _to_gate, 500: _to_gate},
    )
    return Gate(app, service, access, _dialect_of, public=frozenset([*page_files, "/docs/"]))


def _dialect_of(path: str) -> Dialect:
    claiming = (table for table in _TABLES if path.removeprefix("/v1").startswith(table.prefix))
    return max(claiming, key=lambda table: len(table.prefix)).dialect


def _handler(route: Route) -> HTTPRouteHandler:
    async def handle(request: Request[Any, Any, Any]) -> ASGIApp:
        exchange: Exchange = request.scope["state"]["exchange"]
        named: dict[str, str | None] = {
            name: request.query_params.get(name) for name in route.query
        }
        if "id" in request.path_params:
            named["id"] = request.path_params["id"].removeprefix("/")
        body = [await exchange.read(route.body)] if route.body else []

        async def answer(scope: Any, receive: Any, send: Any) -> None:
            if (reply := await route.handler(exchange, *body, **named)) is not None:
                await exchange.answer(reply)

        return answer

    # A client's base URL may or may not end in /v1.
    bare = route.path.removeprefix("/v1").replace("{id}", "{id:path}")
    return HTTPRouteHandler([bare, f"/v1{bare}"], http_method=route.method, status_code=200)(handle)


def _file_handler(path: str, name: str, content: bytes) -> HTTPRouteHandler:
    @get(path)
    async def send_file(request: Request[Any, Any, Any]) -> Response[bytes]:
        if path != "/" and request.scope["raw_path"].endswith(b"/"):  # its links are relative
            return Redirect(f"../{path.rpartition('/')[2]}")
        media_type = _MEDIA_TYPES[name.rpartition(".")[2]]
        return Response(content, media_type=media_type, headers=_PAGE_HEADERS)

    return send_file


_description = cache(lambda: describe_api(ROUTES))


async def _openapi(exchange: Exchange) -> object:
    return _description()


def _to_gate(request: Request[Any, Any, Any], error: Exception) -> NoReturn:
    """The gate answers every failure, so that all of them have one shape."""
    route = f"{request.method} {request.scope['path'][:200]!r}"
    if isinstance(error, NotFoundException):
        raise NotFound(f"There is no route {route}. /docs lists them.")
    if isinstance(error, MethodNotAllowedException):
        raise WrongMethod(f"There is no route {route}: that path takes another method.")
    raise error
