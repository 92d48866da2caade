"""Keeps a client's text from becoming control tokens: its `<|im_end|>` stays plain text.

`hide` swaps each such spelling for a placeholder before the template renders. `encode` then makes
control tokens only of the spellings that the template wrote, and turns placeholders back to text.
"""

import re
import secrets
from collections.abc import Iterable
from itertools import groupby
from os.path import commonprefix
from typing import Any

from cortexlite.worker.llama.vocabulary import Vocabulary

_MEDIA_NONCE = f"8{secrets.randbelow(10**19):019}"
_MEDIA_MARK = re.compile(_MEDIA_NONCE + r"(\d{4})")


def media_mark(number: int) -> str:
    """Text that holds the place of an image or a clip in a template. No client can guess it."""
    return f"{_MEDIA_NONCE}{number:04}"


def any_of(words: Iterable[str]) -> str:
    """A regex for any of the words, longest first. It is a trie, so many words are still fast."""
    words = sorted(set(words))
    if not words:
        return "(?!)"  # matches nothing
    stem = commonprefix(words)  # noqa: RUF071 (these are not paths)
    tails = [word[len(stem) :] for word in words]
    branches = [any_of(group) for first, group in groupby(tails, lambda tail: tail[:1]) if first]
    optional = "?" if "" in tails else ""
    return re.escape(stem) + (f"(?:{'|'.join(branches)}){optional}" if branches else "")


class ControlGuard:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._ids = vocabulary.control_ids  # by spelling
        self._spelling = re.compile(f"({any_of(self._ids)})")
        # A placeholder is all digits, which a template's trim, upper and tojson leave alone.
        self._nonce = f"9{secrets.randbelow(10**19):019}"
        self._placeholder = re.compile(self._nonce + r"(\d{7})")

    def hide(self, value: Any) -> Any:
        """JSON-like data with a placeholder for each control token's spelling."""
        if isinstance(value, str):
            return self._spelling.sub(lambda found: f"{self._nonce}{self._ids[found[0]]:07}", value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return [self.hide(item) for item in value] if isinstance(value, list) else value

    def restore(self, text: str) -> str:
        return self._placeholder.sub(lambda found: self._vocabulary.spelling(int(found[1])), text)

    def encode(self, text: str) -> list[int]:
        """Tokenize a prompt that was rendered from hidden data. Media n becomes the id ~n."""
        tokens = []
        # Splitting on a group puts plain text at the even indexes, and matches at the odd ones.
        for index, run in enumerate(_MEDIA_MARK.split(text)):
            tokens += [~int(run)] if index % 2 else self._encode_text(run)
        return tokens

    def _encode_text(self, text: str) -> list[int]:
        if self._nonce not in text:
            return self._vocabulary.encode(text, special=True)
        tokens = []
        for index, run in enumerate(self._spelling.split(text)):
            tokens += [self._ids[run]] if index % 2 else self._vocabulary.encode(self.restore(run))
        return tokens
