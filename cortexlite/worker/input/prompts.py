"""A job's prompt, in any of its forms, to checked tokens."""

from bisect import bisect_left
from collections.abc import Callable
from functools import lru_cache, partial
from os.path import commonprefix

from msgspec.structs import replace

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput, PromptTooLong, see
from cortexlite.ipc.events import Text, Tokens
from cortexlite.ipc.jobs import (
    Chat,
    Detokenize,
    Generate,
    Media,
    Message,
    ModelSettings,
    Render,
    Tokenize,
)
from cortexlite.ipc.loading import Load
from cortexlite.worker.background import Background
from cortexlite.worker.cancellation import check_cancelled
from cortexlite.worker.constraints.lark import Rules
from cortexlite.worker.input.chat import ChatEncoder, Prompt
from cortexlite.worker.input.infill import fim_prompt
from cortexlite.worker.input.media import MediaTokens
from cortexlite.worker.input.media_encoder import MediaEncoder
from cortexlite.worker.llama.control_tokens import media_mark
from cortexlite.worker.llama.model import LlamaModel
from cortexlite.worker.output.scanner import plain_text
from cortexlite.worker.toolcalls.history import turn_starts, without_oldest

# One replaces what the model cannot take in a tool's result. An error would end an agent's loop.
_NOTICES = {
    "image": "[An image, which this model cannot see.]",
    "audio": "[Audio, which this model cannot hear.]",
}
_COUNTED_CONTEXTS = 8  # the error for a prompt up to this many contexts long has its exact length
_LEAST_REPLY = 1024  # a context that can grow does so, sooner than leave a reply fewer tokens


class PromptBuilder:
    def __init__(self, model: LlamaModel, load: Load, media_encoder: MediaEncoder | None) -> None:
        self._model = model
        self._load = load
        self._media_encoder = media_encoder
        self._chat_encoder = lru_cache(maxsize=16)(self._new_chat_encoder)
        self._vocabulary = model.vocabulary
        self._template = model.template("tool_use") or model.template()
        self._context = load.context

    def prepare_for_chats(self) -> None:
        """Start to find the control tokens and compile the template, while the load goes on.

        A failure is not kept, so the first chat meets it again and reports it.
        """
        if self._template:
            Background().start(partial(self._chat_encoder, None))

    def describe(self) -> dict[str, str | None]:
        vocabulary = self._vocabulary
        return {
            "tokenizer_class": self._model.metadata("tokenizer.ggml.model"),
            "bos_token": vocabulary.spelling(vocabulary.bos) or None,
            "eos_token": vocabulary.spelling(vocabulary.eos) or None,
            "pad_token": vocabulary.spelling(vocabulary.pad) or None,
            "chat_template": self._template,
        }

    def prompts(self, job: Generate, settings: ModelSettings) -> list[Prompt]:
        if (settings.longest_context or 0) <= self._context:
            settings = replace(settings, longest_context=None)
        grammar = None
        if job.constraint and not isinstance(job.prompts[0], Chat):
            rules = Rules({})
            grammar = rules.finish(rules.constraint(job.constraint))
        return [self._prompt(job, index, settings, grammar) for index in range(len(job.prompts))]

    def _prompt(
        self, job: Generate, index: int, settings: ModelSettings, text_grammar: str | None
    ) -> Prompt:
        check_cancelled()
        given = job.prompts[index]
        where = f"{job.param}[{index}]" if len(job.prompts) > 1 else job.param
        if isinstance(given, Chat):
            prompt = self._chat_prompt(given, job, settings, where)
        else:
            tokens = self._after_earlier(self._completion_tokens(given, job, settings, where), job)
            prompt = Prompt(tokens, plain_text, text_grammar)
            if self._may_cut(prompt, job, settings):
                prompt = self._cut(prompt, job)
        if not prompt.tokens:
            raise InvalidInput(
                f"'{where}' is empty, and this model has no BOS token to start from.", job.param
            )
        shortest_reply = 0 if job.max_tokens == 0 else 1
        needed = len(prompt.tokens) + shortest_reply
        if shortest_reply and (longest := settings.longest_context) and needed <= longest:
            needed = min(len(prompt.tokens) + min(self._reply_room(job), _LEAST_REPLY), longest)
        if needed > self._context:
            raise self._too_long(len(prompt.tokens), needed, where, job.param)
        return prompt

    def _chat_prompt(
        self, chat: Chat, job: Generate, settings: ModelSettings, where: str
    ) -> Prompt:
        room = self._most_read(job, settings)
        check = partial(self._check_text, where=where, param=job.param, room=room)
        encoder = self._chat_encoder(settings.template)
        chat, media = self._extract_media(_with_settings(chat, settings))
        if chat.truncate and not settings.longest_context:
            render = partial(encoder.render, check_length=partial(check, room=self._context))
            chat = self._truncate(chat, job, render, media)
        prompt = encoder.encode(chat, job.constraint, check)
        tokens = self._after_earlier(self._with_bos(prompt.tokens), job)
        shift = len(tokens) - len(prompt.tokens)
        prompt = prompt._replace(
            tokens=tokens, branch_points=tuple(point + shift for point in prompt.branch_points)
        )
        if media:
            prompt = _with_media(prompt, media)
        if self._may_cut(prompt, job, settings):
            other = self._with_bos(encoder.render(_with_other_ending(chat), check))
            prompt = self._cut(prompt, job, len(commonprefix([other, tokens])))  # noqa: RUF071
        if prompt.slices and prompt.slices[-1].end == len(prompt.tokens):
            raise InvalidInput(
                "The prompt ends with an image or a clip. Add text after it.", job.param
            )
        return prompt

    def _after_earlier(self, tokens: list[int], job: Generate) -> list[int]:
        """The tokens after those of Ollama's `context`, if the job has that, with no second BOS."""
        has_bos = self._vocabulary.adds_bos and tokens[:1] == [self._vocabulary.bos]
        return (job.earlier or []) + (tokens[1:] if job.earlier and has_bos else tokens)

    def tokenize(self, job: Tokenize, settings: ModelSettings) -> Tokens:
        vocabulary, room = self._vocabulary, max(self._context, limits.TOKENIZE_TOKENS)

        def check(text: str) -> None:
            if vocabulary.too_many_tokens(text, room):
                raise InvalidInput(f"The text has more than {room} tokens to list.", "prompt")

        if isinstance(job.prompt, Chat):
            chat, media = self._extract_media(_with_settings(job.prompt, settings))
            ids = self._with_bos(self._chat_encoder(settings.template).render(chat, check))
            ids = _with_media(Prompt(ids, plain_text, None), media).tokens
        else:
            check(job.prompt)
            ids = vocabulary.encode(job.prompt, special=job.parse_special)
            ids = vocabulary.with_special_tokens(ids) if job.add_special else ids
        return Tokens(ids, list(map(vocabulary.piece, ids)) if job.pieces else None)

    def render(self, job: Render, settings: ModelSettings) -> Text:
        """A chat's prompt, without the BOS that tokenizing it would add."""
        text = self._chat_encoder(settings.template).text(_with_settings(job.prompt, settings))
        vocabulary = self._vocabulary
        bos = vocabulary.spelling(vocabulary.bos) if vocabulary.adds_bos else ""
        return Text(text.removeprefix(bos))

    def text(self, job: Detokenize) -> Text:
        self._vocabulary.check(job.tokens, "'tokens'", "tokens")
        return Text(self._vocabulary.decode(job.tokens))

    def _new_chat_encoder(self, catalog_template: str | None) -> ChatEncoder:
        if (template := catalog_template or self._template) is None:
            raise InvalidInput(
                "This model has no chat template. Use /v1/completions, or give it one with "
                "'template' in a catalog.",
                "messages",
            )
        # Branch points say where to save checkpoints, which only these models need.
        needs_checkpoints = bool(self._load.profile and self._load.profile.needs_checkpoints)
        return ChatEncoder(template, self._vocabulary, branch_points=needs_checkpoints)

    def _extract_media(self, chat: Chat) -> tuple[Chat, list[MediaTokens]]:
        """The chat with a mark in its text for each image and clip, and their tokens."""
        if not chat.media:
            return chat, []
        taken: list[Media] = []
        messages = []
        for message in chat.messages:
            parts, start = [], 0
            for one in message.media:
                parts.append(message.content[start : one.at])
                if one.kind in self._load.media:
                    parts.append(media_mark(len(taken)))
                    taken.append(one)
                elif message.role == "tool":
                    parts.append(_NOTICES[one.kind])
                else:
                    raise self._not_taken(one)
                start = one.at
            has_notice = any(one.kind not in self._load.media for one in message.media)
            text = ("\n" if has_notice else "").join(
                filter(None, [*parts, message.content[start:]])
            )
            messages.append(replace(message, content=text, media=[]))
        if len(taken) > limits.MEDIA:
            raise InvalidInput(
                f"There are more than {limits.MEDIA} images and clips.", taken[limits.MEDIA].where
            )
        tokens = self._media_encoder.tokenize(taken) if self._media_encoder else []
        return replace(chat, messages=messages), tokens

    def _not_taken(self, media: Media) -> InvalidInput:
        sense = "see images" if media.kind == "image" else "hear"
        why = f"{self._load.name} cannot {sense}. {self._load.why_no_projector}".strip()
        return InvalidInput(f"'{media.where}' is {media.noun}, and {why}", media.where)

    def _truncate(
        self,
        chat: Chat,
        job: Generate,
        render: Callable[[Chat], list[int]],
        media: list[MediaTokens],
    ) -> Chat:
        """The chat if it fits. If not, drop the fewest old turns that leave room for a reply."""

        def fits(shorter: Chat, reply: int) -> bool:
            check_cancelled()
            try:
                tokens = self._with_bos(render(shorter))
            except InvalidInput as error:
                if error.code != "context_length_exceeded":
                    raise
                return False
            cells = sum(len(media[~token].tokens) if token < 0 else 1 for token in tokens)
            return cells + reply <= self._context

        def start_at(index: int) -> Chat:
            kept = without_oldest(chat.messages, index, keep_systems=chat.keep_systems)
            return replace(chat, messages=kept)

        starts = turn_starts(chat.messages)
        if not starts or fits(chat, 1):
            return chat
        reply = self._reply_room(job)
        found = bisect_left(starts[:-1], True, key=lambda index: fits(start_at(index), reply))
        return start_at(starts[found])

    def _may_cut(self, prompt: Prompt, job: Generate, settings: ModelSettings) -> bool:
        """Whether the prompt is too long, and the job would rather lose its middle than fail."""
        too_long = len(prompt.tokens) >= self._context and not settings.longest_context
        return too_long and job.cut_after is not None and not prompt.slices

    def _cut(self, prompt: Prompt, job: Generate, opening: int = 0) -> Prompt:
        """Drop tokens from the prompt's middle, to leave room for a reply.

        The cut begins after BOS and `job.cut_after` tokens, or after the `opening` tokens that come
        before the last message's text. An eighth of the room is kept for the prompt's end.
        """
        assert job.cut_after is not None
        room = max(self._context - self._reply_room(job), 1)
        start = max(len(self._with_bos([])) + job.cut_after, opening)
        start = min(start, room - room // 8 - 1)
        return prompt._replace(
            tokens=prompt.tokens[:start] + prompt.tokens[start - room :],
            branch_points=tuple(point for point in prompt.branch_points if point <= start),
        )

    def _reply_room(self, job: Generate) -> int:
        """The tokens to keep free for the reply, when we choose how much of a prompt to keep."""
        return min(job.max_tokens or self._context, self._context // 8 + 1)

    def _completion_tokens(
        self, given: str | list[int], job: Generate, settings: ModelSettings, where: str
    ) -> list[int]:
        vocabulary, suffix = self._vocabulary, job.suffix
        # An empty suffix asks for fill-in-the-middle only where that is possible.
        if suffix == "" and job.files is None and (job.echo or vocabulary.fim is None):
            suffix = None
        if isinstance(given, str):
            self._check_text(
                given + (suffix or ""), where, job.param, self._most_read(job, settings)
            )
            tokens = vocabulary.encode(given, special=suffix is None)
        else:
            vocabulary.check(given, f"'{where}'", "prompt")
            tokens = given
        if suffix is not None:
            room = self._context - 1 - self._reply_room(job)  # one is for BOS
            return self._with_bos(fim_prompt(vocabulary, tokens, suffix, job.files, room))
        if not tokens and vocabulary.bos is not None:
            return [vocabulary.bos]
        return self._with_bos(tokens) if isinstance(given, str) else tokens

    def _with_bos(self, tokens: list[int]) -> list[int]:
        bos = self._vocabulary.bos
        lacks_it = self._vocabulary.adds_bos and tokens[:1] != [bos]
        return [bos, *tokens] if lacks_it and bos is not None else tokens

    def _most_read(self, job: Generate, settings: ModelSettings) -> int:
        """The most tokens of a prompt that is tokenized whole: to cut it, or to say its length."""
        most = limits.TOKENIZE_TOKENS
        if job.cut_after is None:
            most = min(most, _COUNTED_CONTEXTS * self._context)
        return max(most, settings.longest_context or self._context)

    def _check_text(self, text: str, where: str, param: str, room: int) -> None:
        if floor := self._vocabulary.too_many_tokens(text, room):
            raise self._too_long(floor, floor + 1, where, param, exact=False)

    def _too_long(
        self, tokens: int, needed: int, where: str, param: str, *, exact: bool = True
    ) -> PromptTooLong:
        """Anthropic's clients read the numbers from "N tokens > M maximum", to shorten a chat."""
        most = min(self._context, tokens - 1)  # a prompt that just fits leaves no room to reply
        trained = self._model.trained_context
        if self._context >= trained:
            way_out = "Shorten it."
        elif self._load.fixed_context:
            way_out = f"Shorten it, or serve with a larger --context (up to {trained})."
        elif needed > trained:
            way_out = f"Shorten it: the context can grow only to {trained}."
        else:
            way_out = (
                "A context that long does not fit in memory. Shorten it, serve with --kv-cache "
                "q8_0, or raise --memory."
            )
        error = PromptTooLong(
            f"The prompt is too long: {'' if exact else 'at least '}{tokens} tokens > {most} "
            f"maximum. This model's context holds {self._context}, for '{where}' and the reply "
            f"together. {way_out} {see('context')}",
            param,
            "context_length_exceeded",
        )
        error.needed_context = needed
        return error


def _with_settings(chat: Chat, settings: ModelSettings) -> Chat:
    """The chat, with the catalog's settings where it has none of its own."""
    if settings.system and chat.messages[0].role != "system":
        chat = replace(chat, messages=[Message("system", settings.system), *chat.messages])
    # A request's effort overrides the catalog's variables for thinking.
    overridden = ("enable_thinking", "thinking", "reasoning_effort") if chat.effort else ()
    return replace(
        chat,
        truncate=settings.truncate if chat.truncate is None else chat.truncate,
        variables={k: v for k, v in settings.variables.items() if k not in overridden}
        | chat.variables,
    )


def _with_other_ending(chat: Chat) -> Chat:
    """A chat whose prompt differs from this one's from where the last message's text begins."""
    return replace(chat, messages=[*chat.messages[:-1], replace(chat.messages[-1], content="\a")])


def _with_media(prompt: Prompt, media: list[MediaTokens]) -> Prompt:
    """The prompt with the tokens of media n in place of the negative id ~n."""
    tokens: list[int] = []
    slices, starts = [], []
    for token in prompt.tokens:
        starts.append(len(tokens))
        if token < 0:
            slices += [s._replace(start=s.start + len(tokens)) for s in media[~token].slices]
        tokens += media[~token].tokens if token < 0 else [token]
    branch_points = tuple(starts[point] for point in prompt.branch_points if point < len(starts))
    return prompt._replace(tokens=tokens, slices=tuple(slices), branch_points=branch_points)
