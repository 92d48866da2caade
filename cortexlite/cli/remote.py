"""A running server, and ps and stop: the models in it."""

from contextlib import suppress
from typing import Annotated, Any

from cortexlite.cli.options import (
    DEFAULT_HOST,
    DEFAULT_PORT,
    ApiKey,
    AsJson,
    Host,
    Port,
    model_argument,
)
from cortexlite.cli.output import duration, print_json, print_table, printable, say
from cortexlite.ipc.errors import Unavailable, format_size


class NoServer(Unavailable):
    pass


class Remote:
    """A running server."""

    def __init__(self, host: str, port: int, api_key: str | None) -> None:
        host = {"0.0.0.0": DEFAULT_HOST, "::": "::1"}.get(host, host)
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self.api_key = api_key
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
        from cortexlite.home import home_digest

        with suppress(Unavailable, LookupError, TypeError):
            if self.call("library")["home"] == home_digest():
                self.call("models/pull", {"model": name, "stream": False})

    def call(self, path: str, body: object = None) -> Any:
        import httpx2

        from cortexlite.local_http import PLAIN_HTTP

        try:
            reply = httpx2.request(
                "POST" if body else "GET",
                f"{self.url}/v1/{path}",
                json=body,
                headers=self._headers,
                timeout=httpx2.Timeout(None if body else 30, connect=5),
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
                "Start one with 'cortexlite serve'."
            ) from None


def ps(
    host: Host = DEFAULT_HOST,
    port: Port = DEFAULT_PORT,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """List the models that a running server has loaded."""
    cards = Remote(host, port, api_key).call("models")["data"]
    loaded = [card for card in cards if card.get("loaded")]
    if as_json:
        return print_json(loaded)
    if not loaded:
        return print("No model is loaded.")
    rows = []
    for card in loaded:
        worker, name = card["worker"], card["id"]
        owner = worker.get("model", name)
        shared = owner != name and owner in [other["id"] for other in loaded]
        memory = f"with {owner}" if shared else format_size(worker["memory"])
        use = card["context_length"], worker["requests"], worker["device"], _unloading(worker)
        rows.append((name, memory, *use))
    print_table([("NAME", "MEMORY", "CONTEXT", "REQUESTS", "DEVICE", "UNLOADS"), *rows])


def _unloading(worker: dict[str, Any]) -> str:
    if (left := worker.get("unloads_in")) is None:
        return "never"
    return f"{duration(left)} after use" if worker["requests"] else f"in {duration(left)}"


def stop(
    model: Annotated[str, model_argument("A loaded model.")],
    host: Host = DEFAULT_HOST,
    port: Port = DEFAULT_PORT,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Unload a model from a running server."""
    outcome = Remote(host, port, api_key).call("models/stop", {"model": model})
    if as_json:
        return print_json(outcome)
    name, was_loaded = printable(outcome["model"]), outcome["message"] == "Unloaded"
    print(f"Unloaded {name}" if was_loaded else f"{name} was not loaded")
