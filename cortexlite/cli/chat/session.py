"""A terminal chat's turns and settings. It sends each question and prints the reply."""

import json
from pathlib import Path
from typing import Any

import typer

from cortexlite.cli.chat.client import ChatClient
from cortexlite.cli.chat.images import content_part, take_images
from cortexlite.cli.output import printable, say
from cortexlite.ipc.errors import InvalidInput

JsonObject = dict[str, Any]

_SPEEDS = (
    "Prompt: {prompt_n} tokens at {prompt_per_second:.1f} tokens/s, and {cache_n} cached. "
    "Reply: {predicted_n} tokens at {predicted_per_second:.1f} tokens/s."
)


def output_schema(given: str) -> dict[str, Any]:
    """The `response_format` for 'json', a JSON Schema, or the path of a schema file."""
    if given.lower() == "json":
        return {"type": "json_object"}
    try:
        text = given if given.lstrip().startswith("{") else Path(given).read_text("utf-8-sig")
        return {"type": "json_schema", "json_schema": {"schema": json.loads(text)}}
    except (OSError, ValueError) as error:
        raise InvalidInput(
            f"The format is not 'json', a JSON Schema or a file of one: {error}"
        ) from None


class ChatSession:
    def __init__(
        self, client: ChatClient, system: str | None, settings: dict[str, Any], *, verbose: bool
    ) -> None:
        self.client = client
        self.system = system
        self.settings = settings  # fields of each request
        self.verbose = verbose
        self.turns: list[JsonObject] = []
        self._images: list[JsonObject] = []  # for the next question

    def attach(self, paths: list[Path]) -> None:
        self._images += map(content_part, paths)

    def ask(self, typed: str, piped: str = "") -> None:
        """Send a question and print the reply. A reply that Ctrl-C cuts stays in the chat."""
        typed, named = take_images(typed, self.client.name, sees=self.client.sees)
        images, self._images = [*self._images, *named], []
        text = "\n\n".join(filter(None, [typed, piped]))
        content = [*images, {"type": "text", "text": text}] if images else text
        question = {"role": "user", "content": content}
        turns = self._turns_that_fit(question)
        pieces: list[str] = []
        try:
            self._print_reply(self._messages([*turns, question]), pieces)
        finally:
            if pieces:
                self.turns = [*turns, question, {"role": "assistant", "content": "".join(pieces)}]
        if not pieces:
            say("The reply has no text, so this turn is left out of the chat.")

    def _messages(self, turns: list[JsonObject]) -> list[JsonObject]:
        return [{"role": "system", "content": self.system}, *turns] if self.system else turns

    def _turns_that_fit(self, question: JsonObject) -> list[JsonObject]:
        """The turns so far, less the oldest ones if the reply would have too little room."""
        turns = self.turns
        share = 7 / 8  # of the context, which the prompt may fill
        while turns:
            counted = self.client.call(
                "/tokenize", {"messages": self._messages([*turns, question])}
            )
            if counted["count"] <= share * counted["max_model_len"]:
                break
            turns = turns[2:]
            share = 5 / 8  # dropping turns loses the cached prefix, so drop many and do it rarely
        if dropped := (len(self.turns) - len(turns)) // 2:
            which = f"{dropped} turns were" if dropped > 1 else "turn was"
            say(f"The context is full, so the oldest {which} dropped.")
        return turns

    def _print_reply(self, messages: list[JsonObject], pieces: list[str]) -> None:
        """Stream a reply to stdout and into `pieces`. Reasoning goes to stderr."""
        body = {"messages": messages, "timings_per_token": True}
        thinking = False
        finish_reason = None
        timings: dict[str, float] = {}
        try:
            for chunk in self.client.stream(self.settings | body):
                (choice,) = chunk["choices"]
                finish_reason = choice["finish_reason"]
                timings = chunk.get("timings", timings)
                if thought := choice["delta"].get("reasoning_content"):
                    thinking = True
                    typer.secho(printable(thought), dim=True, nl=False, err=True)
                if text := choice["delta"].get("content"):
                    if thinking:
                        thinking = False
                        typer.echo("\n", err=True)
                    pieces.append(text)
                    print(printable(text), end="", flush=True)
        finally:
            if pieces:
                print(flush=True)
        if finish_reason == "length":
            count = timings["predicted_n"]
            say(f"The reply was cut after {count} tokens, by its limit or a full context.")
        if self.verbose:
            say(_SPEEDS.format_map(timings))
