"""Compiles a grammar with llguidance, and says at each step which tokens it allows."""

import re
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.worker.llama.stack import with_stack_for
from cortexlite.worker.llama.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_ITEMS_IN_ROW = 20 * limits.OPTIONAL_PROPERTIES


class GrammarMatcher:
    """One sequence's position in a compiled grammar."""

    def __init__(self, start: "LLMatcher", vocabulary_size: int) -> None:
        self._start = start
        self._size = vocabulary_size

    def fresh(self) -> "GrammarMatcher":
        """Another matcher at the start of the same grammar."""
        return GrammarMatcher(self._start, self._size)

    @cached_property
    def _matcher(self) -> "LLMatcher":
        return self._start.deep_copy()

    @property
    def complete(self) -> bool:
        """Whether the text is whole, and nothing may follow it."""
        return self._matcher.is_stopped()

    def allowed(self) -> NDArray[np.bool_]:
        """A mask over the vocabulary for the next token."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def forced(self) -> list[int]:
        """The tokens that must come next, which need no sampling."""
        return self._matcher.compute_ff_tokens()

    def valid(self, tokens: list[int]) -> list[int]:
        """The longest start of `tokens` that could come next."""
        return tokens[: self._matcher.validate_tokens(tokens)]

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0]
            raise InvalidInput(f"The output constraint could not be followed: {reason}")


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._compile = lru_cache(maxsize=8)(self._start)

    def compile(self, lark: str, param: str) -> GrammarMatcher:
        start = with_stack_for(len(lark), partial(self._compile, lark))
        if start.is_error():
            lines = start.get_error().splitlines()  # numbered lines quote our grammar: drop them
            reason = " ".join(line.strip() for line in lines if not re.match(r" *\d+ \|", line))
            raise InvalidInput(f"'{param}' cannot be enforced: {reason[:400]}", param)
        return GrammarMatcher(start, self._vocabulary.size)

    def _start(self, lark: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        parser_limits = LLParserLimits(verbose_errors=False, max_items_in_row=_ITEMS_IN_ROW)
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=parser_limits)
        # Some errors show only at the first mask. They must be found before the reply starts.
        matcher.compute_bitmask()
        return matcher

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        return LLTokenizer(
            TokenizerWrapper(_TokenSource(self._vocabulary)),
            eos_token=sorted(self._vocabulary.ends),
        )


class _TokenSource:
    """A vocabulary as llguidance reads it.

    Only control tokens are special. Others such as `<think>` are their text, so that one grammar
    serves a model that has them as tokens and a model that spells them out.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        if not vocabulary.ends:
            raise InvalidInput("This model has no end token, so its output cannot be constrained.")
        self._vocabulary = vocabulary
        self.eos_token_id = min(vocabulary.ends)
        self.bos_token_id = vocabulary.bos
        self.tokens = vocabulary.all_pieces()
        self.special_token_ids = sorted(vocabulary.controls | vocabulary.ends)

    def __call__(self, data: bytes) -> list[int]:
        text = data.decode()
        if not self._vocabulary.adds_space:
            return self._vocabulary.encode(text)
        # This tokenizer adds a space before any text. A newline takes that space, and is cut off.
        return self._vocabulary.encode("\n" + text)[len(self._vocabulary.encode("\n")) :]
