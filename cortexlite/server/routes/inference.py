"""Completions, chat, transcription, embeddings, reranking and the tokenizer."""

from functools import partial

from cortexlite.ipc.errors import Unavailable
from cortexlite.ipc.events import Text, Tokens
from cortexlite.ipc.jobs import Detokenize
from cortexlite.ipc.loading import Ready
from cortexlite.models.model import Model
from cortexlite.protocols.cohere import Ranking, RerankRequest, ranking
from cortexlite.protocols.markdown import Element, MarkdownRequest, parse
from cortexlite.protocols.openai.chat import ChatChoice, ChatReply, ChatRequest
from cortexlite.protocols.openai.chunks import Envelope
from cortexlite.protocols.openai.completions import (
    CompletionChoice,
    CompletionReply,
    CompletionRequest,
)
from cortexlite.protocols.openai.embeddings import EmbeddingList, EmbeddingRequest, embedding_list
from cortexlite.protocols.openai.failures import OPENAI
from cortexlite.protocols.openai.transcriptions import (
    Transcription,
    TranscriptionReply,
    TranscriptionRequest,
)
from cortexlite.protocols.vllm import (
    Detokenized,
    DetokenizeRequest,
    Tokenized,
    TokenizeRequest,
    tokenized,
)
from cortexlite.server.http.exchange import Exchange, off_loop, on_large_thread
from cortexlite.server.http.relay import generate, run_job
from cortexlite.server.routes.table import Table

table = Table(OPENAI)


@table.route("POST", "/v1/chat/completions", body=ChatRequest, reply=Envelope[ChatChoice])
async def chat(exchange: Exchange, request: ChatRequest) -> None:
    """Reply to a conversation."""
    model = await exchange.service.model(request.model, "generation")
    reply = ChatReply(request, model.name)
    await generate(exchange, model, request.to_job(), reply, stream=request.stream)


@table.route("POST", "/v1/completions", body=CompletionRequest, reply=Envelope[CompletionChoice])
async def completions(exchange: Exchange, request: CompletionRequest) -> None:
    """Continue one prompt or many."""
    model = await exchange.service.model(request.model, "generation")
    reply = CompletionReply(request, model.name)
    await generate(
        exchange, model, request.to_job(model.entry.max_tokens), reply, stream=request.stream
    )


@table.route(
    "POST", "/v1/audio/transcriptions", body=TranscriptionRequest, reply=Transcription, form=True
)
async def transcribe(exchange: Exchange, request: TranscriptionRequest) -> None:
    """Write down what is said in a WAV, MP3 or FLAC file, with a model that hears."""
    model = await exchange.service.model(request.model, "generation")
    to_job = partial(request.to_job, model.template, thinks=model.thinks)
    job = await off_loop(exchange.request_size, to_job)
    await generate(exchange, model, job, TranscriptionReply(request), stream=request.stream)


@table.route("POST", "/v1/embeddings", body=EmbeddingRequest, reply=EmbeddingList)
async def embeddings(exchange: Exchange, request: EmbeddingRequest) -> EmbeddingList:
    """Turn texts or token ids into unit vectors."""
    model = await exchange.service.model(request.model, "embedding")
    # Some clients send tiktoken's token ids, which must be decoded to text for this model.
    decode_ids = exchange.service.tiktoken.get(model.entry.tiktoken or "")
    if model.entry.tiktoken and not decode_ids:
        raise Unavailable(f"The tiktoken encoding '{model.entry.tiktoken}' could not be loaded.")
    job = await off_loop(exchange.request_size, request.to_job, decode_ids)
    accumulator = await run_job(exchange, model, job)
    return await off_loop(accumulator.size, embedding_list, request, model.name, accumulator)


@table.route("POST", "/v1/reranking", body=RerankRequest, reply=Ranking)
@table.route("POST", "/v1/rerank", body=RerankRequest, reply=Ranking)
async def rerank(exchange: Exchange, request: RerankRequest) -> Ranking:
    """Order documents by how well they answer a query."""
    model = await exchange.service.model(request.model, "rerank")
    return ranking(request, model.name, await run_job(exchange, model, request.to_job()))


@table.route("POST", "/v2/rerank", body=RerankRequest, reply=Ranking)
async def rerank_v2(exchange: Exchange, request: RerankRequest) -> Ranking:
    """Rerank with the defaults of Cohere's second version, which cuts long documents."""
    request.truncate = request.truncate is not False
    request.return_documents = bool(request.return_documents)
    return await rerank(exchange, request)


@table.route("POST", "/tokenize", body=TokenizeRequest, reply=Tokenized)
async def tokenize(exchange: Exchange, request: TokenizeRequest) -> Tokenized:
    """List the token ids of a text or a conversation."""
    model = await exchange.service.named_or_only(request.model)
    (tokens,) = (await run_job(exchange, model, request.to_job())).others
    assert isinstance(tokens, Tokens)
    return tokenized(request, tokens, exchange.service.pool.context_of(model))


@table.route("POST", "/detokenize", body=DetokenizeRequest, reply=Detokenized)
async def detokenize(exchange: Exchange, request: DetokenizeRequest) -> Detokenized:
    """Turn token ids into text."""
    model = await exchange.service.named_or_only(request.model)
    (text,) = (await run_job(exchange, model, Detokenize(request.tokens))).others
    assert isinstance(text, Text)
    return Detokenized(text.text, text.text)


@table.route("GET", "/tokenizer_info", reply=dict[str, str | None], query=("model",))
async def tokenizer_info(exchange: Exchange, model: str | None) -> dict[str, str | None]:
    """Describe a model's special tokens and chat template."""
    found = await exchange.service.named_or_only(model)
    return tokenizer_of(found, await exchange.service.pool.start(found))


@table.route("POST", "/v1/markdown", body=MarkdownRequest, reply=Element)
async def markdown(exchange: Exchange, request: MarkdownRequest) -> Element:
    """Parse a reply's Markdown into a tree, for the playground."""
    return await on_large_thread(parse, request.text)


def tokenizer_of(model: Model, ready: Ready) -> dict[str, str | None]:
    return ready.tokenizer | {
        "chat_template": model.entry.template or ready.tokenizer["chat_template"]
    }
