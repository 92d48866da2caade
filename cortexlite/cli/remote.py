"""The server that a command talks to, and the commands ps and stop."""

import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from cortexlite.cli.options import (
    DEFAULT_HOST,
    DEFAULT_PORT,
    ApiKey,
    AsJson,
    FlagGroup,
    Host,
    Port,
    model_argument,
)
from cortexlite.cli.output import duration, print_result, printable, say
from cortexlite.home import home_digest
from cortexlite.ipc.errors import ModelFailure, Unavailable, format_size, see
from cortexlite.sidecar import Server, ServerError


class NoServer(Unavailable):
    """Nothing answers at the address, or not as cortexlite does."""


class Remote(FlagGroup):
    """The server that --host and --port name, which may not be running."""

    def __init__(
        self, host: Host = DEFAULT_HOST, port: Port = DEFAULT_PORT, api_key: ApiKey = None
    ) -> None:
        host = {"0.0.0.0": DEFAULT_HOST, "::": "::1"}.get(host, host)
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self.api_key = api_key
        # Windows tries a closed port for two seconds. An open one on this machine answers at once.
        is_local = host in (DEFAULT_HOST, "::1", "localhost")
        self._connect_seconds = 0.3 if sys.platform == "win32" and is_local else 5
        self._headers = {b"authorization": f"Bearer {api_key}".encode()} if api_key else {}

    def cards(self) -> list[dict[str, Any]]:
        """Its models. There are none if no server is running, or if it will not say."""
        try:
            return [card for card in self.call("models")["data"] if "digest" in card]
        except (NoServer, LookupError, TypeError):
            return []
        except Unavailable as error:
            say(f"Going on without the server at {self.url}. {error.message}")
            return []

    def offer(self, name: str) -> None:
        """Have it serve an installed model, if it is running and has the same library."""
        try:
            if self.call("library")["home"] == home_digest():
                self.call("models/pull", {"model": name, "stream": False})
        except (NoServer, LookupError, TypeError):
            pass
        except Unavailable as error:
            say(f"The server at {self.url} was not told of {name}. {error.message}")

    def call(self, path: str, body: object = None) -> Any:
        import httpx2

        from cortexlite.local_http import PLAIN_HTTP

        try:
            reply = httpx2.request(
                "POST" if body else "GET",
                f"{self.url}/v1/{path}",
                json=body,
                headers=self._headers,
                timeout=httpx2.Timeout(None if body else 30, connect=self._connect_seconds),
                **PLAIN_HTTP,
            )
            if reply.status_code == 401:
                raise Unavailable("The API key is missing or wrong. Give it with --api-key.")
            if reply.is_error:
                raise Unavailable(reply.json()["error"]["message"])
            return reply.json()
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, LookupError, TypeError):
            raise NoServer(
                f"No cortexlite server answers at {self.url.removeprefix('http://')}. "
                f"Start one with 'cortexlite serve'. {see('connect')}"
            ) from None


@contextmanager
def own_server(
    models: list[str], catalogs: list[Path] | None, folders: list[Path] | None, flags: list[str]
) -> Iterator[Remote]:
    """A server for one command, on a free port and with a key of its own."""
    options = [
        *(f"--catalog={path}" for path in catalogs or []),
        *(f"--models-dir={path}" for path in folders or []),
        *flags,
        "--drain-timeout=0",
    ]
    try:
        with Server(*models, api_key=secrets.token_hex(16), options=options) as server:
            yield Remote(DEFAULT_HOST, int(server.url.rpartition(":")[2]), server.api_key)
    except ServerError as error:
        raise ModelFailure(str(error)) from None


def ps(remote: Remote, as_json: AsJson = False) -> None:
    """List the models that a running server has loaded."""
    loaded = [card for card in remote.call("models")["data"] if card.get("loaded")]
    table = [
        ("NAME", "MEMORY", "CONTEXT", "REQUESTS", "DEVICE", "UNLOADS"),
        *(_row(card, loaded) for card in loaded),
    ]
    print_result(loaded, table if loaded else "No model is loaded.", as_json=as_json)
    if not as_json:
        for card in loaded:
            if why := card["worker"].get("why"):
                print(printable(f"{card['id']}: {why}"))


def _row(card: dict[str, Any], loaded: list[dict[str, Any]]) -> tuple[object, ...]:
    worker, name = card["worker"], card["id"]
    owner = worker.get("model", name)
    shared = owner != name and owner in [other["id"] for other in loaded]
    memory = f"with {owner}" if shared else format_size(worker["memory"])
    use = card["context_length"], worker["requests"], worker["device"], _unloading(worker)
    return name, memory, *use


def _unloading(worker: dict[str, Any]) -> str:
    if (left := worker.get("unloads_in")) is None:
        return "never"
    return f"{duration(left)} after use" if worker["requests"] else f"in {duration(left)}"


def stop(
    model: Annotated[str, model_argument("A loaded model.")],
    remote: Remote,
    as_json: AsJson = False,
) -> None:
    """Unload a model from a running server."""
    outcome = remote.call("models/stop", {"model": model})
    name, was_loaded = outcome["model"], outcome.get("was_loaded", True)  # an older server omits it
    message = f"Unloaded {name}" if was_loaded else f"{name} was not loaded"
    print_result(outcome, message, as_json=as_json)
