"""POST /v1/audio/transcriptions: a clip and an instruction, as a chat for a model that hears."""

import base64
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.events import Delta, Event, TokenLogprob
from cortexlite.ipc.jobs import Chat, Generate, Media, Message, Sampling
from cortexlite.protocols.chat_checks import build_message
from cortexlite.protocols.decoding import Unsupported, refuse_unsupported, unsupported
from cortexlite.protocols.openai.chunks import Alternative, token_text
from cortexlite.protocols.reply import Accumulator, Reply, sse

_INSTRUCTION = "Transcribe audio to text"
_UNSUPPORTED: dict[str, Any] = {
    "timestamp_granularities": [],
    "known_speaker_names": [],
    "known_speaker_references": [],
}


class TranscriptionRequest(Struct):
    model: str
    file: bytes
    language: str | None = None
    languages: list[str] | None = None
    prompt: str | None = None
    keywords: list[str] | None = None
    response_format: str | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    stream: bool | None = None
    include: list[Literal["logprobs"]] | None = None
    timestamp_granularities: Unsupported = None
    known_speaker_names: Unsupported = None
    known_speaker_references: Unsupported = None

    def to_job(self, template: str, *, thinks: bool) -> Generate:
        refuse_unsupported(self, _UNSUPPORTED)
        if self.response_format not in (None, "json", "text"):
            raise unsupported("response_format", "Give json or text: there are no timestamps.")
        clip = Media(base64.b64encode(self.file).decode(), "file", kind="audio")
        if "<|tool_list_start|>" in template:  # LFM2-Audio was trained on this system prompt
            messages = [Message("system", "Perform ASR."), build_message("user", [clip])]
            if hints := self._hints():
                messages[0].content += hints
        else:
            messages = [build_message("user", [_INSTRUCTION + self._hints(), clip])]
        return Generate(
            prompts=[Chat(messages, effort="none" if thinks else None)],
            # Speech repeats itself, so a chat model's penalties would change its words.
            sampling=Sampling(
                temperature=self.temperature or 0,
                presence_penalty=0,
                frequency_penalty=0,
                repeat_penalty=1,
            ),
            logprobs=0 if self.include else None,
            param="file",
        )

    def _hints(self) -> str:
        hints = {
            "language": self.language or ", ".join(self.languages or []),
            "context": self.prompt,
            "keywords": ", ".join(self.keywords or []),
        }
        return "".join(f" ({name}: {text})" for name, text in hints.items() if text)


class TranscriptionUsage(Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    type: str = "tokens"


class Transcription(Struct):
    text: str
    usage: TranscriptionUsage
    logprobs: list[Alternative] | UnsetType = UNSET


class _Done(Transcription, tag="transcript.text.done"):
    pass


class _Delta(Struct, tag="transcript.text.delta"):
    delta: str
    logprobs: list[Alternative] | UnsetType = UNSET


class TranscriptionReply(Reply):
    def __init__(self, request: TranscriptionRequest) -> None:
        self._request = request
        self._sent: list[Delta] = []

    def body(self, accumulator: Accumulator) -> Transcription | str:
        whole = self._whole(Transcription, accumulator.deltas(0), accumulator)
        return f"{whole.text}\n" if self._request.response_format == "text" else whole

    def chunks(self, event: Event, accumulator: Accumulator) -> Iterator[bytes]:
        if isinstance(event, Delta) and event.part == "content":
            self._sent.append(event)
            yield sse(_Delta(event.text, self._logprobs(event.logprobs)))

    def closing(self, accumulator: Accumulator) -> Iterator[bytes]:
        yield sse(self._whole(_Done, self._sent, accumulator))
        yield b"data: [DONE]\n\n"

    def _whole(
        self, kind: type[Transcription], deltas: list[Delta], accumulator: Accumulator
    ) -> Transcription:
        heard, written = accumulator.prompt_tokens, accumulator.completion_tokens
        if accumulator.finished[0].reason == "length":  # this API has no field that could say so
            raise InvalidInput(
                f"The transcript was cut after {written} tokens, by the model's context or its "
                "'max_tokens'. Send 'file' in shorter parts.",
                "file",
                "context_length_exceeded",
            )
        content = [delta for delta in deltas if delta.part == "content"]
        return kind(
            "".join(delta.text for delta in content),
            TranscriptionUsage(heard, written, heard + written),
            self._logprobs([token for delta in content for token in delta.logprobs]),
        )

    def _logprobs(self, tokens: list[TokenLogprob]) -> list[Alternative] | UnsetType:
        if not self._request.include:
            return UNSET
        return [Alternative(token_text(t.piece), t.logprob or 0.0, list(t.piece)) for t in tokens]
