"""Lets a parser of streamed text be written as if all the text were there.

A parser is a generator over a `Scanner`. Each `yield from scanner.…` suspends it until enough
text has arrived, so its result cannot depend on how the text was cut. If the text ends while the
parser waits, the parser is abandoned. So it may loop for ever, and needs no code for a cut reply.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from cortexlite.ipc.events import Part
from cortexlite.worker.output.stops import Stops

_T = TypeVar("_T")
Reading = Generator[None, None, _T]  # a part of a parser, which `yield from` runs for its result
Parser = Callable[["Scanner"], Reading[None]]

DEPTH_CHANGE = {"{": 1, "[": 1, "(": 1, "}": -1, "]": -1, ")": -1}
_IN_STRING = re.compile(r'["\\]')
_OUTSIDE_STRING = re.compile(r'["{}\[\]]')


class _TextEnded(Exception):
    """Unwinds a parser that waits for more text when there is none to come."""


class Scanner:
    def __init__(self, parser: Parser) -> None:
        self.unread = ""
        self._ended = False
        self._parts: list[tuple[Part, str]] = []
        self._parser = parser(self)

    def feed(self, text: str, *, last: bool = False) -> list[tuple[Part, str]]:
        """Run the parser as far as the text allows, and return what it emitted."""
        self.unread += text
        self._ended = last
        try:
            next(self._parser, None)
        except _TextEnded:
            self.unread = ""
        parts, self._parts = self._parts, []
        return parts

    def emit(self, part: Part, text: str) -> None:
        if text or part == "call":
            self._parts.append((part, text))

    def stream_until(self, sink: Part | Callable[[str], None], *markers: str) -> Reading[str]:
        """Hand text to `sink` as it arrives, up to the first marker. Consume and return that.

        With no markers, it streams all the rest and never returns.
        """
        send = sink if callable(sink) else lambda text: self.emit(sink, text)
        stops = Stops(markers)
        while (found := stops.first(self.unread)) is None:
            send(self._take(len(self.unread) if self._ended else stops.safe_length(self.unread)))
            yield from self._more()
        send(self._take(found[0]))
        return self._take(len(found[1]))

    def read_until(self, *markers: str) -> Reading[str]:
        """The text before the first marker. The marker is consumed too."""
        pieces: list[str] = []
        yield from self.stream_until(pieces.append, *markers)
        return "".join(pieces)

    def peek(self, *options: str) -> Reading[str | None]:
        """The option that comes next, if any. White space before a match is consumed."""
        while True:
            ahead = self.unread.lstrip()
            for option in options:
                if ahead.startswith(option):
                    self.unread = ahead
                    return option
            if self._ended or not any(option.startswith(ahead) for option in options):
                return None
            yield

    def accept(self, *options: str) -> Reading[str | None]:
        """Like `peek`, but the option is consumed too."""
        option = yield from self.peek(*options)
        return self._take(len(option)) if option else None

    def match(self, regex: str) -> Reading[re.Match[str]]:
        """Consume the shortest text that the regex matches from here. Slow unless that is short."""
        compiled, end = re.compile(regex, re.DOTALL), 0
        while not (found := compiled.match(self.unread, 0, end)):
            while end == len(self.unread):
                yield from self._more()
            end += 1
        self._take(found.end())
        return found

    def skip(self, characters: str) -> Reading[None]:
        while not (rest := self.unread.lstrip(characters)):
            self.unread = ""
            yield from self._more()
        self.unread = rest

    def stream_json_object(self, part: Part) -> Reading[None]:
        """Emit text up to the end of the JSON object that comes next."""
        yield from self.skip(" \n")
        depth, quoted, at = 0, False, 0
        while True:
            found = (_IN_STRING if quoted else _OUTSIDE_STRING).search(self.unread, at)
            if found is None:
                at = max(0, at - len(self.unread))  # 1 when an escape's character is yet to come
                self.emit(part, self._take(len(self.unread)))
                yield from self._more()
                continue
            at = found.end()
            if found[0] == "\\":
                at += 1  # past the escaped character
            elif found[0] == '"':
                quoted = not quoted
            depth += DEPTH_CHANGE.get(found[0], 0)
            if depth <= 0:
                self.emit(part, self._take(at))
                return

    def _take(self, length: int) -> str:
        taken, self.unread = self.unread[:length], self.unread[length:]
        return taken

    def _more(self) -> Reading[None]:
        if self._ended:
            raise _TextEnded
        yield


def plain_text(scanner: Scanner) -> Reading[None]:
    """The parser for a reply that is all content."""
    yield from scanner.stream_until("content")
