"""Routes as data, from which both the Litestar app and the OpenAPI description are built."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from cortexlite.protocols.dialect import Dialect

Method = Literal["GET", "POST", "DELETE"]
Handler = Callable[..., Awaitable[object]]
_H = TypeVar("_H", bound=Handler)


@dataclass(frozen=True)
class Route:
    """The handler is called with the exchange, then the decoded body if the route has one, then
    the query parameters and the path's `id` by name.

    It returns the body of a 200, or None if it has already sent its reply.
    """

    method: Method
    path: str  # may end in {id}, which matches slashes too
    handler: Handler
    body: Any  # the type that the request's JSON is decoded into, or None
    reply: Any  # the reply's type, for the OpenAPI description only
    query: tuple[str, ...]  # the names of its query parameters, which are all optional
    dialect: Dialect
    form: bool = False  # the body is a multipart form, and not JSON


class Table(list[Route]):
    """One module's routes. Every path that starts with `prefix`, after any /v1, gets its errors
    and streams in `dialect`. That includes the 404 for an unknown path."""

    def __init__(self, dialect: Dialect, prefix: str = "") -> None:
        self.dialect = dialect
        self.prefix = prefix

    def route(
        self,
        method: Method,
        path: str,
        *,
        body: Any = None,
        reply: Any = None,
        query: tuple[str, ...] = (),
        form: bool = False,
    ) -> Callable[[_H], _H]:
        def add(handler: _H) -> _H:
            self.append(Route(method, path, handler, body, reply, query, self.dialect, form))
            return handler

        return add
