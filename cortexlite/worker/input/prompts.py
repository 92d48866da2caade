"""A job's prompt, in any of its forms, to checked tokens."""

from bisect import bisect_left
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import pairwise

from msgspec.structs import replace

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.events import Text, Tokens
from cortexlite.ipc.jobs import Chat, Detokenize, Generate, Message, ModelSettings, Tokenize
from cortexlite.ipc.loading import Load
from cortexlite.worker.cancellation import check_cancelled
from cortexlite.worker.constraints.lark import Rules
from cortexlite.worker.input.chat import ChatEncoder, Prompt
from cortexlite.worker.input.image_encoder import ImageEncoder, ImageTokens
from cortexlite.worker.input.infill import fim_extra_files, fim_prompt
from cortexlite.worker.llama.control_tokens import image_mark
from cortexlite.worker.llama.model import LlamaModel
from cortexlite.worker.output.scanner import plain_text
from cortexlite.worker.toolcalls.history import turn_starts, without_oldest

_UNSEEN = "[An image, which this model cannot see.]"  # a tool's must not end an agent's loop


class PromptBuilder:
    def __init__(self, model: LlamaModel, load: Load, image_encoder: ImageEncoder | None) -> None:
        self._image_encoder = image_encoder
        self._why_no_vision = f"{load.name} cannot see images. {load.why_no_vision}".strip()
        self._encoder = lru_cache(maxsize=16)(self._new_encoder)
        self._vocabulary = model.vocabulary
        self._template = model.template("tool_use") or model.template()
        self._kind = model.metadata("tokenizer.ggml.model")
        self._context = load.context
        self._checkpoints = bool(load.profile and (load.profile.recurrent or load.profile.window))
        self._trained = model.trained_context

    def describe(self) -> dict[str, str | None]:
        vocabulary = self._vocabulary
        return {
            "tokenizer_class": self._kind,
            "bos_token": vocabulary.spelling(vocabulary.bos) or None,
            "eos_token": vocabulary.spelling(vocabulary.eos) or None,
            "pad_token": vocabulary.spelling(vocabulary.pad) or None,
            "chat_template": self._template,
        }

    def prompts(self, job: Generate, settings: ModelSettings) -> list[Prompt]:
        grammar = None
        if job.constraint and not isinstance(job.prompts[0], Chat):
            rules = Rules({})
            grammar = rules.finish(rules.constraint(job.constraint))
        prompts = []
        for index, given in enumerate(job.prompts):
            check_cancelled()
            where = f"{job.param}[{index}]" if len(job.prompts) > 1 else job.param
            check = partial(self._check_text, where=where, param=job.param)
            if isinstance(given, Chat):
                encoder = self._encoder(settings.template)
                chat, seen = self._marked(_with_settings(given, settings))
                if chat.truncate:
                    chat = self._fitted(chat, job, partial(self._length, encoder, seen, check))
                prompt = encoder.encode(chat, job.constraint, check)
                prompt = prompt._replace(tokens=self._with_bos(prompt.tokens))
            else:
                if isinstance(given, str):
                    check(given + (job.suffix or ""))
                prompt = Prompt(self._plain(given, job, where), plain_text, grammar)
            if job.earlier:
                repeated = prompt.tokens[:1] == [self._vocabulary.bos] and self._vocabulary.adds_bos
                prompt = prompt._replace(tokens=job.earlier + prompt.tokens[repeated:])
            if isinstance(given, Chat) and seen:
                prompt = _with_images(prompt, seen)
                if prompt.slices and prompt.slices[-1].end == len(prompt.tokens):
                    raise InvalidInput(
                        "The prompt ends with an image. Add text after it.", job.param
                    )
            if not prompt.tokens:
                raise InvalidInput(
                    f"'{where}' is empty, and this model has no BOS token to start from.", job.param
                )
            if len(prompt.tokens) + (job.max_tokens != 0) > self._context:
                raise self._too_long(str(len(prompt.tokens)), where, job.param)
            prompts.append(prompt)
        return prompts

    def tokenize(self, job: Tokenize, settings: ModelSettings) -> Tokens:
        vocabulary, room = self._vocabulary, max(self._context, limits.TOKENIZE_TOKENS)

        def check(text: str) -> None:
            if vocabulary.too_many_tokens(text, room):
                raise InvalidInput(f"The text has more than {room} tokens to list.", "prompt")

        if isinstance(job.prompt, Chat):
            chat, seen = self._marked(_with_settings(job.prompt, settings))
            ids = self._with_bos(self._encoder(settings.template).render(chat, check))
            ids = _with_images(Prompt(ids, plain_text, None), seen).tokens
        else:
            check(job.prompt)
            ids = vocabulary.encode(job.prompt, special=job.parse_special)
            ids = vocabulary.with_special_tokens(ids) if job.add_special else ids
        return Tokens(ids, list(map(vocabulary.piece, ids)) if job.pieces else None)

    def text(self, job: Detokenize) -> Text:
        self._vocabulary.check(job.tokens, "'tokens'", "tokens")
        return Text(self._vocabulary.decode(job.tokens))

    def _new_encoder(self, own: str | None) -> ChatEncoder:
        if (template := own or self._template) is None:
            raise InvalidInput(
                "This model has no chat template. Use /v1/completions, or give it one with "
                "'template' in a catalog.",
                "messages",
            )
        return ChatEncoder(template, self._vocabulary, branch_points=self._checkpoints)

    def _marked(self, chat: Chat) -> tuple[Chat, list[ImageTokens]]:
        """The chat with text in place of each image, and what each mark in that text stands for."""
        if not (images := chat.images):
            return chat, []
        numbers, messages = iter(range(len(images))), []
        for message in chat.messages:
            if message.images and not self._image_encoder and message.role != "tool":
                where = message.images[0].where
                raise InvalidInput(f"'{where}' is an image, and {self._why_no_vision}", where)
            cuts = [0, *(image.at for image in message.images), len(message.content)]
            parts = [message.content[: cuts[1]]]
            for start, end in pairwise(cuts[1:]):
                parts += [image_mark(next(numbers)) if self._image_encoder else _UNSEEN]
                parts += [message.content[start:end]]
            text = ("" if self._image_encoder else "\n").join(filter(None, parts))
            messages.append(replace(message, content=text, images=[]))
        if self._image_encoder and len(images) > limits.IMAGES:
            where = images[limits.IMAGES].where
            raise InvalidInput(f"There are more than {limits.IMAGES} images.", where)
        return replace(chat, messages=messages), self._image_encoder.tokenize(
            images
        ) if self._image_encoder else []

    def _length(
        self,
        encoder: ChatEncoder,
        seen: list[ImageTokens],
        check: Callable[[str], None],
        chat: Chat,
    ) -> int:
        check_cancelled()
        tokens = self._with_bos(encoder.render(chat, check))
        return len(tokens) + sum(len(seen[~token].tokens) - 1 for token in tokens if token < 0)

    def _fitted(self, chat: Chat, job: Generate, length: Callable[[Chat], int]) -> Chat:
        """The chat if it fits, and else without enough old turns to leave a reply room."""

        def fits(shorter: Chat, reply: int) -> bool:
            try:
                return length(shorter) + reply <= self._context
            except InvalidInput as error:
                if error.code != "context_length_exceeded":
                    raise
                return False

        def start_at(index: int) -> Chat:
            return replace(chat, messages=without_oldest(chat.messages, index))

        starts = turn_starts(chat.messages)
        if not starts or fits(chat, 1):
            return chat
        reply = self._reply_room(job)
        found = bisect_left(starts[:-1], True, key=lambda index: fits(start_at(index), reply))
        return start_at(starts[found])

    def _reply_room(self, job: Generate) -> int:
        return min(job.max_tokens or self._context, self._context // 8 + 1)

    def _plain(self, given: str | list[int], job: Generate, where: str) -> list[int]:
        vocabulary, suffix = self._vocabulary, job.suffix
        if suffix == "" and job.files is None and (job.echo or vocabulary.fim is None):
            suffix = None
        if isinstance(given, str):
            tokens = vocabulary.encode(given, special=suffix is None)
        else:
            vocabulary.check(given, f"'{where}'", "prompt")
            tokens = given
        if suffix is not None:
            param = "suffix" if job.files is None else "input_suffix"
            tokens = fim_prompt(vocabulary, tokens, suffix, param)
            if job.files:
                room = self._context - len(tokens) - 1 - self._reply_room(job)
                tokens = fim_extra_files(vocabulary, job.files, room) + tokens
            return self._with_bos(tokens)
        if not tokens and vocabulary.bos is not None:
            return [vocabulary.bos]
        return self._with_bos(tokens) if isinstance(given, str) else tokens

    def _with_bos(self, tokens: list[int]) -> list[int]:
        bos = self._vocabulary.bos
        lacks_it = self._vocabulary.adds_bos and tokens[:1] != [bos]
        return [bos, *tokens] if lacks_it and bos is not None else tokens

    def _check_text(self, text: str, where: str, param: str) -> None:
        if floor := self._vocabulary.too_many_tokens(text, self._context):
            raise self._too_long(f"at least {floor}", where, param)

    def _too_long(self, tokens: str, where: str, param: str) -> InvalidInput:
        way_out = "Shorten it."
        if self._context < self._trained:
            way_out = f"Shorten it, or serve with a larger --context (up to {self._trained})."
        return InvalidInput(
            f"The prompt is too long: '{where}' has {tokens} tokens, and this model's context "
            f"holds {self._context}, the reply included. {way_out}",
            param,
            "context_length_exceeded",
        )


def _with_settings(chat: Chat, settings: ModelSettings) -> Chat:
    """The chat, with the catalog's settings where it has none of its own."""
    lacks_system = settings.system and chat.messages[0].role != "system"
    thinking = ("enable_thinking", "thinking", "reasoning_effort") if chat.effort else ()
    return replace(
        chat,
        messages=[Message("system", settings.system or "")] * bool(lacks_system) + chat.messages,
        truncate=settings.truncate if chat.truncate is None else chat.truncate,
        variables={k: v for k, v in settings.variables.items() if k not in thinking}
        | chat.variables,
    )


def _with_images(prompt: Prompt, seen: list[ImageTokens]) -> Prompt:
    """The prompt with each image's cells in place of its one negative id."""
    tokens: list[int] = []
    slices, starts = [], []
    for token in prompt.tokens:
        starts.append(len(tokens))
        if token < 0:
            slices += [s._replace(start=s.start + len(tokens)) for s in seen[~token].slices]
        tokens += seen[~token].tokens if token < 0 else [token]
    branch_points = tuple(
        starts[parting] for parting in prompt.branch_points if parting < len(starts)
    )
    return prompt._replace(tokens=tokens, slices=tuple(slices), branch_points=branch_points)
