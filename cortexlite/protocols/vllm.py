"""The tokenizer routes, in vLLM's shape and in llama-server's."""

from typing import Any

from msgspec import Struct

from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.events import Tokens
from cortexlite.ipc.jobs import Tokenize
from cortexlite.protocols.decoding import Unsupported, refuse_unsupported
from cortexlite.protocols.openai.chat import set_ending
from cortexlite.protocols.openai.messages import Messages, to_messages
from cortexlite.protocols.openai.tools import Tools, to_chat


class TokenizeRequest(Struct):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    tools: Tools | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    return_token_strs: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    content: str | None = None
    add_special: bool | None = None
    parse_special: bool | None = None
    with_pieces: bool | None = None
    chat_template: Unsupported = None

    def to_job(self) -> Tokenize:
        refuse_unsupported(self, {"chat_template": []})
        pieces = bool(self.return_token_strs or self.with_pieces)
        if [self.prompt, self.content, self.messages].count(None) != 2:
            raise InvalidInput("Send one of 'prompt', 'content' and 'messages'.", "prompt")
        if self.messages is None:
            add_special = self.add_special_tokens if self.add_special is None else self.add_special
            if add_special is None:  # on by default for vLLM's `prompt`, off for `content`
                add_special = self.content is None
            text = self.prompt or self.content or ""
            return Tokenize(text, add_special, pieces, self.parse_special is not False)
        variables = self.chat_template_kwargs or {}
        chat = to_chat(to_messages(self.messages), self.tools, None, None, variables=variables)
        set_ending(chat, self.continue_final_message, self.add_generation_prompt)
        return Tokenize(chat, pieces=pieces)


class Piece(Struct):
    id: int
    piece: str | list[int]  # bytes, for part of a character


class Tokenized(Struct):
    count: int
    max_model_len: int
    tokens: list[int | Piece]
    token_strs: list[str] | None


def tokenized(request: TokenizeRequest, found: Tokens, context: int) -> Tokenized:
    pieces = found.pieces or []
    texts = [piece.decode(errors="replace") for piece in pieces]
    tokens: list[int | Piece] = list(found.ids)
    if request.with_pieces:
        tokens = [
            Piece(token, text if text.encode() == piece else list(piece))
            for token, piece, text in zip(found.ids, pieces, texts, strict=True)
        ]
    return Tokenized(len(tokens), context, tokens, texts if request.return_token_strs else None)


class DetokenizeRequest(Struct):
    tokens: list[int]
    model: str | None = None


class Detokenized(Struct):
    prompt: str
    content: str
