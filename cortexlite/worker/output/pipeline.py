"""One choice's token bytes to deltas: UTF-8, then the reply's parser, then the stop strings.

The last two hold text back, so each log-probability waits here until its text is sent.
"""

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
        # The decoder is never flushed, so a character that `max_tokens` cuts short is dropped.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._scanner = Scanner(parser)
        self._matcher = StopMatcher(stops, keep=keep_stop)
        self._min_tokens = min_tokens
        self._fed = self._sent = 0  # characters of content into and out of the matcher
        # Log-probabilities, by where their text is held. The matcher's have offsets in the content.
        self._in_parser: list[TokenLogprob] = []
        self._in_matcher: deque[tuple[int, TokenLogprob]] = deque()

    @property
    def stop(self) -> str | None:
        """The stop string that has matched, if any."""
        return self._matcher.matched

    def push(self, piece: bytes, logprob: TokenLogprob | None = None) -> list[Delta]:
        text = self._decoder.decode(piece)
        self._tokens += 1
        self.characters += len(text)
        if logprob:
            self._in_parser.append(logprob)
        deltas = self._route(self._scanner.feed(text))
        if text and not self._scanner.unread:
            self._in_parser.clear()  # their text was markup, reasoning or a call
        return deltas

    def finish(self) -> list[Delta]:
        """All the text that was held back, unless a stop string has ended the reply."""
        deltas = self._route(self._scanner.feed("", last=True))
        deltas += self._content(self._matcher.release())
        if self._in_parser and self.stop is None:
            deltas.append(Delta(self._choice, "content", "", self._in_parser))
        return deltas

    def _route(self, parts: list[tuple[Part, str]]) -> list[Delta]:
        deltas = []
        for part, text in parts:
            if self.stop is not None:
                break
            if part == "content":
                self._in_matcher.extend((self._fed, logprob) for logprob in self._in_parser)
                self._in_parser.clear()
                self._fed += len(text)
                may_stop = self._tokens > self._min_tokens
                deltas += self._content(self._matcher.feed(text) if may_stop else text)
            else:
                deltas += self._content(self._matcher.release())
                deltas.append(Delta(self._choice, part, text))
            if part == "call":
                self.calls += 1
            elif part == "reasoning":
                self.reasoning_tokens = self._tokens
        return deltas

    def _content(self, text: str) -> list[Delta]:
        self._sent += len(text)
        logprobs = []
        while self._in_matcher and self._in_matcher[0][0] < self._sent:
            logprobs.append(self._in_matcher.popleft()[1])
        return [Delta(self._choice, "content", text, logprobs)] if text else []
