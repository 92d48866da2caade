"""One choice's token bytes to deltas, with each log-probability beside the text it belongs to."""

import codecs
from collections import deque

from cortexlite.ipc.events import Delta, Part, TokenLogprob
from cortexlite.worker.output.scanner import Parser, Scanner
from cortexlite.worker.output.stops import StopMatcher, Stops


class TextPipeline:
    def __init__(
        self,
        choice: int,
        parser: Parser,
        stops: Stops,
        *,
        keep_stop: bool = False,
        min_tokens: int = 0,
    ) -> None:
        self.characters = 0  # decoded so far
        self.reasoning_tokens = 0
        self.calls = 0
        self._choice = choice
        self._tokens = 0
        # It is never flushed, so a character that the limit cuts short is dropped.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._scanner = Scanner(parser)
        self._matcher = StopMatcher(stops, keep=keep_stop)
        self._min_tokens = min_tokens
        self._fed = self._sent = 0  # characters of content into and out of the matcher
        self._unplaced: list[TokenLogprob] = []  # of tokens whose text the parser still holds
        self._placed: deque[tuple[int, TokenLogprob]] = deque()  # by their offset in the content

    @property
    def stop(self) -> str | None:
        return self._matcher.matched

    def push(self, piece: bytes, logprob: TokenLogprob | None = None) -> list[Delta]:
        text = self._decoder.decode(piece)
        self._tokens += 1
        self.characters += len(text)
        if logprob:
            self._unplaced.append(logprob)
        deltas = self._route(self._scanner.feed(text))
        if text and not self._scanner.unread:
            self._unplaced.clear()  # they were markup, reasoning or a call
        return deltas

    def finish(self) -> list[Delta]:
        """All that was held back, unless a stop string has claimed it."""
        if self.stop is not None:
            return []
        deltas = self._route(self._scanner.feed("", last=True))
        deltas += self._content(self._matcher.release())
        if self._unplaced and self.stop is None:
            deltas.append(Delta(self._choice, "content", "", self._unplaced))
        return deltas

    def _route(self, parts: list[tuple[Part, str]]) -> list[Delta]:
        deltas = []
        for part, text in parts:
            if self.stop is not None:
                break
            if part == "content":
                self._placed.extend((self._fed, logprob) for logprob in self._unplaced)
                self._unplaced.clear()
                self._fed += len(text)
                may_stop = self._tokens > self._min_tokens
                deltas += self._content(self._matcher.feed(text) if may_stop else text)
                continue
            deltas += self._content(self._matcher.release())
            deltas.append(Delta(self._choice, part, text))
            self.calls += part == "call"
            if part == "reasoning":
                self.reasoning_tokens = self._tokens
        return deltas

    def _content(self, text: str) -> list[Delta]:
        self._sent += len(text)
        logprobs = []
        while self._placed and self._placed[0][0] < self._sent:
            logprobs.append(self._placed.popleft()[1])
        return [Delta(self._choice, "content", text, logprobs)] if text else []
