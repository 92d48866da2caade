"""llama-server's own routes. Its clients may leave the model out."""

from typing import Any

from msgspec.structs import replace

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.events import Text, Tokens
from cortexlite.ipc.jobs import Generate, Tokenize
from cortexlite.models.model import Model
from cortexlite.protocols.llama_server.embedding import (
    LlamaEmbedding,
    LlamaEmbeddingRequest,
    embeddings,
)
from cortexlite.protocols.llama_server.properties import Properties, properties
from cortexlite.protocols.llama_server.reply import LlamaReply
from cortexlite.protocols.llama_server.request import (
    InfillRequest,
    LlamaCompletionRequest,
    LlamaRequest,
    TemplateReply,
    TemplateRequest,
    texts_among_ids,
)
from cortexlite.protocols.openai.failures import OPENAI
from cortexlite.server.http.exchange import Exchange, off_loop
from cortexlite.server.http.relay import generate, run_job
from cortexlite.server.routes.inference import tokenizer_of
from cortexlite.server.routes.table import Table

table = Table(OPENAI)
_Results = dict[str, Any] | list[dict[str, Any]]


@table.route("POST", "/completion", body=LlamaCompletionRequest, reply=_Results)
async def completion(exchange: Exchange, request: LlamaCompletionRequest) -> None:
    """Continue one prompt or many, as llama-server does."""
    model = await exchange.service.model_or_only(request.model, "generation")
    texts = await off_loop(exchange.request_size, lambda: request.texts)
    tokens_of = await _tokenize_each(exchange, model, texts, "prompt")
    bos = await _tokenize(exchange, model, Tokenize("")) if texts else []
    job = await off_loop(exchange.request_size, request.to_job, tokens_of, bos[:1])
    await _generate(exchange, model, request, job)


@table.route("POST", "/infill", body=InfillRequest, reply=_Results)
async def infill(exchange: Exchange, request: InfillRequest) -> None:
    """Fill in the middle of a file, as llama-server does for editors."""
    model = await exchange.service.model_or_only(request.model, "generation")
    await _generate(exchange, model, request, request.to_job())


@table.route("POST", "/embedding", body=LlamaEmbeddingRequest, reply=list[LlamaEmbedding])
async def embedding(exchange: Exchange, request: LlamaEmbeddingRequest) -> list[LlamaEmbedding]:
    """Turn texts or token ids into vectors, as llama-server does."""
    model = await exchange.service.model_or_only(request.model, "embedding")
    texts = await off_loop(exchange.request_size, lambda: texts_among_ids(request.inputs))
    tokens_of = await _tokenize_each(exchange, model, texts, "content")
    job = await off_loop(exchange.request_size, request.to_job, tokens_of)
    accumulator = await run_job(exchange, model, job)
    return await off_loop(accumulator.size, embeddings, accumulator)


@table.route("POST", "/apply-template", body=TemplateRequest, reply=TemplateReply)
async def apply_template(exchange: Exchange, request: TemplateRequest) -> TemplateReply:
    """Return the text that a model is shown for a chat request, to send to /completion."""
    model = await exchange.service.model_or_only(request.model, "generation")
    (text,) = (await run_job(exchange, model, request.to_render())).others
    assert isinstance(text, Text)
    return TemplateReply(text.text)


@table.route("GET", "/props", reply=Properties, query=("model",))
async def props(exchange: Exchange, model: str | None) -> Properties:
    """Describe a loaded model, as llama-server does."""
    found = await exchange.service.named_or_only(model)
    ready = await exchange.service.pool.start(found)
    ready = replace(ready, tokenizer=tokenizer_of(found, ready))
    return properties(found.name, found.files[0].name, found.sampling, ready, found.media)


async def _generate(exchange: Exchange, model: Model, request: LlamaRequest, job: Generate) -> None:
    reply = LlamaReply(request, job, model.name, model.sampling)
    await generate(exchange, model, job, reply, stream=request.stream)


async def _tokenize_each(
    exchange: Exchange, model: Model, texts: set[str], param: str
) -> dict[str, list[int]]:
    if len(texts) > limits.TEXTS_AMONG_IDS:
        raise InvalidInput(
            f"There are more than {limits.TEXTS_AMONG_IDS} texts where token ids may stand.", param
        )
    return {t: await _tokenize(exchange, model, Tokenize(t, add_special=False)) for t in texts}


async def _tokenize(exchange: Exchange, model: Model, job: Tokenize) -> list[int]:
    (tokens,) = (await run_job(exchange, model, job)).others
    assert isinstance(tokens, Tokens)
    return tokens.ids
