"""Finds stop strings in text that arrives in pieces."""

import re
from bisect import bisect_left
from collections.abc import Iterable


class Stops:
    """A set of stop strings. It has no state, so a request's choices share one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._sorted = sorted(set(stops) - {""})
        self._longest = max(map(len, self._sorted), default=0)

    def first(self, text: str) -> tuple[int, str] | None:
        """The offset and the text of the stop that ends first. In a tie, the longer one."""
        found = [(at + len(s), at, s) for s in self._sorted if (at := text.find(s)) >= 0]
        return min(found)[1:] if found else None

    def safe_length(self, text: str) -> int:
        """The length of `text` without the longest tail that could still begin a stop."""
        for start in range(max(0, len(text) - self._longest), len(text)):
            tail = text[start:]
            nearest = bisect_left(self._sorted, tail)
            if nearest < len(self._sorted) and self._sorted[nearest].startswith(tail):
                return start
        return len(text)


class IndentStops(Stops):
    """Stop strings, and also a stop before any line that is indented less than `indent`."""

    def __init__(self, stops: Iterable[str], indent: int) -> None:
        super().__init__(stops)
        # Such a line's start. The group is its first character, if that has arrived.
        self._dedent = re.compile(rf"\n[ \t]{{0,{indent - 1}}}(?:(?=([^ \t]))|\Z)")

    def first(self, text: str) -> tuple[int, str] | None:
        line = self._dedent.search(text)
        if line and line[1]:
            return super().first(text[: line.end()]) or (line.start(), line[0])
        return super().first(text)

    def safe_length(self, text: str) -> int:
        line = self._dedent.search(text)
        return min(super().safe_length(text), line.start() if line else len(text))


class StopMatcher:
    """Holds back one choice's text for as long as it could be the start of a stop."""

    def __init__(self, stops: Stops, *, keep: bool = False) -> None:
        """With `keep`, the stop that matches is sent too."""
        self._stops = stops
        self._keep = keep
        self._held = ""
        self.matched: str | None = None

    def feed(self, text: str) -> str:
        """The text that is now safe to send. Once `matched` is set, feed it no more."""
        window = self._held + text
        if found := self._stops.first(window):
            start, self.matched = found
            self._held = ""
            return window[:start] + self.matched if self._keep else window[:start]
        end = self._stops.safe_length(window)
        self._held = window[end:]
        return window[:end]

    def release(self) -> str:
        """The held text, now that nothing can complete it."""
        held, self._held = self._held, ""
        return held
