"""The API's routes. Each module here has a `table` of them, in one dialect.

To add a route:

1. Declare its request and its reply as msgspec structs, in `protocols/`, under the API it copies.
2. Write its handler in the module here that fits. `/detokenize` in `inference.py` is a short one,
   and `/v1/chat/completions` shows how to stream.

       @table.route("POST", "/v1/example", body=ExampleRequest, reply=ExampleReply)
       async def example(exchange: Exchange, request: ExampleRequest) -> ExampleReply:
           '''This docstring is the route's summary on the /docs page.'''
           model = await exchange.service.model(request.model, "generation")
           return ExampleReply(await count_tokens(exchange, model, request.to_chat()))

   `http/relay.py` runs jobs on a model. To fail, raise an error from `ipc/errors.py`.
3. For a new module, add its table to `_TABLES` below. A dialect goes by the path, so a table that
   is not OpenAI's needs a prefix: `Table(DIALECT, prefix)`.
4. Describe new request fields, and any stream, in `../reference.toml`, and give a whole request
   in `../examples.toml`. Describe the route and its fields in `docs/routes.md`. Tests check
   all three.
5. tests/server/test_openapi.py fuzzes every route, and needs to see it succeed. One that takes an
   `{id}` or manages models needs a call written there.

The key check, the body limits, the log line and the OpenAPI description need no code. Every route
answers both with and without `/v1`.
"""

import re
from collections.abc import Collection

from cortexlite.protocols.anthropic.models import VERSION_HEADER
from cortexlite.protocols.dialect import Dialect
from cortexlite.server.routes import (
    anthropic,
    hub,
    inference,
    llama_server,
    models,
    ollama,
    operations,
    responses,
)

_TABLES = [
    inference.table,
    responses.table,
    anthropic.table,
    ollama.table,
    llama_server.table,
    models.table,
    hub.table,
    operations.table,
]
ROUTES = [route for table in _TABLES for route in table]


def dialect_of(path: str, header_names: Collection[bytes]) -> Dialect:
    """The dialect of the table with the longest matching prefix. The path need not be a route."""
    bare = re.sub("/+", "/", path).removeprefix("/v1")  # the router ignores doubled slashes too
    if bare.startswith("/models") and VERSION_HEADER.encode() in header_names:
        return anthropic.table.dialect  # OpenAI's API and Anthropic's share this path
    matching = (table for table in _TABLES if bare.startswith(table.prefix))
    return max(matching, key=lambda table: len(table.prefix)).dialect
