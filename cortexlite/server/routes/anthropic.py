"""Anthropic's Messages API."""

from cortexlite.protocols.anthropic.failures import ANTHROPIC
from cortexlite.protocols.anthropic.reply import AnthropicMessage, MessagesReply, TokenCount
from cortexlite.protocols.anthropic.request import CountRequest, MessagesRequest
from cortexlite.server.http.exchange import Exchange
from cortexlite.server.http.relay import count_tokens, generate
from cortexlite.server.routes.table import Table

table = Table(ANTHROPIC, "/messages")


@table.route("POST", "/v1/messages", body=MessagesRequest, reply=AnthropicMessage)
async def create_message(exchange: Exchange, request: MessagesRequest) -> None:
    """Reply to a conversation, in Anthropic's dialect."""
    model = await exchange.service.model(request.model, "generation")
    reply = MessagesReply(model.name, request.max_tokens)
    await generate(exchange, model, request.to_job(), reply, stream=request.stream)


@table.route("POST", "/v1/messages/count_tokens", body=CountRequest, reply=TokenCount)
async def count_message_tokens(exchange: Exchange, request: CountRequest) -> TokenCount:
    """Count the prompt tokens that a message would have."""
    model = await exchange.service.model(request.model, "generation")
    return TokenCount(await count_tokens(exchange, model, request.to_chat()))
