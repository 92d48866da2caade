"""Text to token ids and back."""

import ctypes
import re
from collections.abc import Sequence
from functools import cache, cached_property, partial

import llama_cpp
import numpy as np

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.worker.llama.stack import with_stack_for

# Words and runs of whitespace are limited in length, so that tokenizing them fits a stack.
_RUN = limits.UNBROKEN_CHARS + 1
_UNBROKEN = re.compile(rf"(?<!\S)\S{{{_RUN}}}|(?<!\s)\s{{{_RUN}}}")
_SAMPLE_CHARS = 8192


def _optional(token: int) -> int | None:
    """llama.cpp gives -1 for a special token that the vocabulary lacks."""
    return token if token >= 0 else None


class Vocabulary:
    def __init__(self, handle: llama_cpp.llama_vocab_p) -> None:
        self._handle = handle
        self.piece = cache(self._read_piece)  # a token's bytes, or a control token's spelling
        self.size = llama_cpp.llama_vocab_n_tokens(handle)
        self.wordpiece = llama_cpp.llama_vocab_type(handle) == llama_cpp.LLAMA_VOCAB_TYPE_WPM
        self.bos = _optional(llama_cpp.llama_vocab_bos(handle))
        self.eos = _optional(llama_cpp.llama_vocab_eos(handle))
        self.sep = _optional(llama_cpp.llama_vocab_sep(handle))
        self.pad = _optional(llama_cpp.llama_vocab_pad(handle))
        self.adds_bos = llama_cpp.llama_vocab_get_add_bos(handle)
        self.adds_eos = llama_cpp.llama_vocab_get_add_eos(handle)
        self.adds_sep = llama_cpp.llama_vocab_get_add_sep(handle)
        # The tokens for filling in the middle: prefix, suffix and middle.
        fim = (
            llama_cpp.llama_vocab_fim_pre(handle),
            llama_cpp.llama_vocab_fim_suf(handle),
            llama_cpp.llama_vocab_fim_mid(handle),
        )
        self.fim = fim if min(fim) >= 0 else None
        self.fim_repository = _optional(llama_cpp.llama_vocab_fim_rep(handle))
        self.fim_file = _optional(llama_cpp.llama_vocab_fim_sep(handle))

    @cached_property
    def controls(self) -> frozenset[int]:
        """The tokens that plain text can never produce."""
        mask = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
        attributes = llama_cpp.llama_vocab_get_attr
        return frozenset(t for t in range(self.size) if attributes(self._handle, t) & mask)

    @cached_property
    def control_ids(self) -> dict[str, int]:
        return {self.spelling(token): token for token in self.controls if self.piece(token)}

    @cached_property
    def ends(self) -> frozenset[int]:
        """The end-of-generation tokens."""
        candidates = self.controls | ({self.eos} if self.eos is not None else set())
        return frozenset(t for t in candidates if llama_cpp.llama_vocab_is_eog(self._handle, t))

    @cached_property
    def suppressed(self) -> list[int]:
        """The tokens that the model's makers say must never be sampled."""
        count = ctypes.c_int32()
        tokens = llama_cpp.llama_vocab_get_suppress_tokens(self._handle, ctypes.byref(count))
        return [t for t in (tokens[i] for i in range(count.value)) if 0 <= t < self.size]

    @cached_property
    def special_tokens_around(self) -> tuple[list[int], list[int]]:
        """The tokens that the model's own tokenizer puts before and after a text."""
        around = self._tokenize(b"", add_special=True, special=False)
        return (around[:1], around[1:]) if self.wordpiece or self.adds_bos else ([], around)

    @cached_property
    def adds_space(self) -> bool:
        """Whether tokenizing puts a space before the text, as SentencePiece does."""
        return b"".join(map(self.piece, self.encode("a"))).startswith(b" ")

    def with_special_tokens(self, tokens: list[int]) -> list[int]:
        """Add `special_tokens_around`, on each side that does not have them already."""
        before, after = self.special_tokens_around
        if tokens[: len(before)] != before:
            tokens = before + tokens
        return tokens if not after or tokens[-len(after) :] == after else tokens + after

    def check(self, tokens: Sequence[int], where: str, param: str, hint: str = "") -> None:
        """Refuse a client's token ids if any is outside the vocabulary."""
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.size:
            bad = next(token for token in tokens if not 0 <= token < self.size)
            raise InvalidInput(
                f"{where} has the token id {bad}, and this model's ids run from 0 to "
                f"{self.size - 1}.{hint}",
                param,
            )

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """Tokenize, adding nothing. With `special`, control tokens' spellings are those tokens."""
        if len(text) >= _RUN and _UNBROKEN.search(text):
            raise InvalidInput(
                f"The text runs for more than {limits.UNBROKEN_CHARS} characters without a break."
            )
        tokenize = partial(self._tokenize, text.encode(), add_special=False, special=special)
        return with_stack_for(len(text), tokenize)

    def too_many_tokens(self, text: str, room: int) -> int | None:
        """A lower bound on a text's tokens, if that is over `room`. None does not mean it fits.

        It refuses a huge text without tokenizing all of it.
        """
        if len(text) <= max(4 * room, _SAMPLE_CHARS):
            return None
        floor = 0
        for start in range(0, len(text), _SAMPLE_CHARS):
            # A cut can turn one token into several, so each sample is counted short.
            sample = self.encode(text[start : start + _SAMPLE_CHARS], special=True)
            floor += max(0, len(sample) - 32)
            if floor > room:
                return floor
        return None

    def spelling(self, token: int | None) -> str:
        return "" if token is None else self.piece(token).decode(errors="replace")

    def all_pieces(self) -> list[bytes]:
        return [self._read_piece(token) for token in range(self.size)]

    def decode(self, tokens: Sequence[int]) -> str:
        text = b"".join(map(self.piece, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_space else text

    def _read_piece(self, token: int, size: int = 64) -> bytes:
        if not 0 <= token < self.size:
            raise ValueError(f"token {token} is outside the vocabulary")
        buffer = ctypes.create_string_buffer(size)
        length = llama_cpp.llama_token_to_piece(self._handle, token, buffer, size, 0, True)
        return buffer.raw[:length] if length >= 0 else self._read_piece(token, -length)

    def _tokenize(self, data: bytes, *, add_special: bool, special: bool) -> list[int]:
        room = len(data) + 8
        while True:
            tokens = np.empty(room, np.int32)
            pointer = tokens.ctypes.data_as(llama_cpp.llama_token_p)
            count = llama_cpp.llama_tokenize(
                self._handle, data, len(data), pointer, room, add_special, special
            )
            if count >= 0:
                return tokens[:count].tolist()  # type: ignore[no-any-return]
            room = -count  # the buffer was too small, and this is what it needs
