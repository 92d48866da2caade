"""Anthropic's Messages API."""

from functools import partial

from cortexlite.protocols.anthropic.context_edits import apply_edits, refuse_compaction
from cortexlite.protocols.anthropic.failures import ANTHROPIC
from cortexlite.protocols.anthropic.reply import (
    AnthropicMessage,
    MessagesReply,
    TokenCount,
    UneditedCount,
)
from cortexlite.protocols.anthropic.request import CountRequest, MessagesRequest
from cortexlite.server.http.exchange import Exchange
from cortexlite.server.http.relay import count_tokens, generate
from cortexlite.server.routes.table import Table

table = Table(ANTHROPIC, "/messages")


@table.route("POST", "/v1/messages", body=MessagesRequest, reply=AnthropicMessage)
async def create_message(exchange: Exchange, request: MessagesRequest) -> None:
    """Reply to a conversation, in Anthropic's dialect."""
    model = await exchange.service.model(request.model, "generation")
    chat, count = request.to_chat(), partial(count_tokens, exchange, model)
    reply = MessagesReply(request, model.name, await apply_edits(chat, request.edits, count))
    await refuse_compaction(chat, request.edits, count)
    await generate(exchange, model, request.to_job(chat), reply, stream=request.stream)


@table.route("POST", "/v1/messages/count_tokens", body=CountRequest, reply=TokenCount)
async def count_message_tokens(exchange: Exchange, request: CountRequest) -> TokenCount:
    """Count the prompt tokens that a message would have."""
    model = await exchange.service.model(request.model, "generation")
    chat, count = request.to_chat(), partial(count_tokens, exchange, model)
    tokens = await count(chat)
    if not request.edits:
        return TokenCount(tokens)
    await apply_edits(chat, request.edits, count)
    return TokenCount(await count(chat), UneditedCount(tokens))
