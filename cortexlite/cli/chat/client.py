"""The server that a chat talks to: a running one that has the model, or one of its own."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx2

from cortexlite.cli.output import progress_bars, say
from cortexlite.cli.remote import Remote, own_server
from cortexlite.ipc.errors import InvalidInput, ModelFailure, NotFound
from cortexlite.local_http import PLAIN_HTTP
from cortexlite.models.library import Library
from cortexlite.models.resolve import only_model
from cortexlite.models.upkeep.health import in_models


class ChatClient:
    def __init__(
        self, catalogs: list[Path], folders: list[Path], flags: dict[str, str], remote: Remote
    ) -> None:
        self._flags = flags
        self.given = self.name = ""  # the model as it was typed, and as the server knows it
        self.sees = self.thinks = False
        self.context: int | None = None  # if the chat has set it
        self._catalogs, self._folders = catalogs, folders
        self._remote = remote
        self._open = ExitStack()
        self._client: httpx2.Client

    def close(self) -> None:
        self._open.close()

    def knows(self, given: str) -> bool:
        """Whether this is the name or the path of a model, which comes before a saved chat."""
        library = Library(self._catalogs, self._folders)
        with suppress(NotFound):
            return bool(library.is_taken(given) or library.locate(given))
        return False

    def open(self, given: str, context: int | None = None) -> None:
        """Change to this model and context. If that fails, the previous ones stay in use."""
        with progress_bars() as report:
            library = Library(self._catalogs, self._folders)
            resolver = library.resolver(report)
            found = resolver.inventory.prepared(only_model(library.obtain(given, resolver), given))
        found.check()
        if "chat" not in found.capabilities:
            raise InvalidInput(f"{given} is for {found.capabilities[0]}, not chat.")
        trained = found.header.number("context_length")
        if context and trained and context > trained:
            raise InvalidInput(
                f"num_ctx is {context}, and {found.name} was trained for {trained}. "
                "Give at most that."
            )
        for problem in library.catalog.unread.values():
            say(problem)
        for finding in in_models(library.catalog, [found]):
            say(finding.text)
        flags = self._flags | ({"context": f"--context={context}"} if context else {})
        cards = [] if flags else self._remote.cards()
        served = [card for card in cards if card["digest"] == found.digests[1]]
        with ExitStack() as opened:
            if served:
                remote, name = self._remote, max(served, key=lambda card: card["loaded"])["id"]
            else:
                server = own_server([given], self._catalogs, self._folders, [*flags.values()])
                remote, name = opened.enter_context(server), found.name
            headers = {"authorization": f"Bearer {remote.api_key}"}
            client = httpx2.Client(base_url=remote.url, headers=headers, timeout=None, **PLAIN_HTTP)
            self._client = opened.enter_context(client)
            self._open.close()
            self._open = opened.pop_all()
        self.given, self.name, self.context = given, name, context
        self.sees, self.thinks = found.sees, found.thinks

    def call(self, path: str, body: dict[str, Any]) -> Any:
        with self._request(path, body) as reply:
            return json.loads(reply.read())

    def stream(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with self._request("/v1/chat/completions", body | {"stream": True}) as reply:
            # Not iter_lines(), which also splits at the Unicode line breaks that a model may write.
            pending = b""
            for data in reply.iter_bytes():
                *lines, pending = (pending + data).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        yield _checked(json.loads(line[6:]))

    @contextmanager
    def _request(self, path: str, body: dict[str, Any]) -> Iterator[httpx2.Response]:
        try:
            content = json.dumps(body | {"model": self.name})
            with self._client.stream("POST", path, content=content) as reply:
                if reply.is_error:
                    _checked(json.loads(reply.read()))
                yield reply
        except httpx2.TransportError:
            raise ModelFailure("The server stopped unexpectedly.") from None


def _checked(message: dict[str, Any]) -> dict[str, Any]:
    if isinstance(error := message.get("error"), str):
        raise ModelFailure(error)
    if error:
        raise ModelFailure(error["message"], code=error["code"])
    return message
