"""GET /v1/models, for a client that sends `anthropic-version`."""

from datetime import UTC, datetime
from typing import Any

from msgspec import structs

from cortexlite.ipc.errors import InvalidInput
from cortexlite.models.model import Model
from cortexlite.protocols.cortex import ModelCard

VERSION_HEADER = "anthropic-version"
_LONGEST_PAGE = 1000


def model_info(card: ModelCard, model: Model) -> dict[str, Any]:
    """Our own card with Anthropic's fields. `capabilities` is in both, and Anthropic's wins."""
    return structs.asdict(card) | {
        "type": "model",
        "display_name": card.id,
        "created_at": datetime.fromtimestamp(card.created, UTC),
        "lifecycle": "active",
        "max_input_tokens": card.context_length,
        "max_tokens": card.context_length,
        "capabilities": _capabilities(model),
    }


def model_page(
    infos: list[dict[str, Any]], limit: str | None, after_id: str | None, before_id: str | None
) -> dict[str, Any]:
    """One page of the list. With no limit, it has every model."""
    if limit is not None and limit not in map(str, range(1, _LONGEST_PAGE + 1)):
        raise InvalidInput(f"'limit' is {limit[:50]!r}. Give 1 to {_LONGEST_PAGE}.", "limit")
    size = int(limit) if limit else len(infos)
    start = _position(infos, after_id, "after_id") + 1 if after_id else 0
    end = _position(infos, before_id, "before_id") if before_id else len(infos)
    between = infos[start:end]
    page = between[-size:] if before_id else between[:size]
    return {
        "object": "list",
        "data": page,
        "has_more": len(page) < len(between),
        "first_id": page[0]["id"] if page else None,
        "last_id": page[-1]["id"] if page else None,
    }


def _position(infos: list[dict[str, Any]], name: str, param: str) -> int:
    ids = [info["id"] for info in infos]
    if name not in ids:
        raise InvalidInput(f"'{param}' is {name[:200]!r}, which is not in the list.", param)
    return ids.index(name)


def _capabilities(model: Model) -> dict[str, Any]:
    no, chats = {"supported": False}, {"supported": "chat" in model.capabilities}
    thinks = {"supported": "chat" in model.capabilities and model.thinks}
    thinking_types = {"enabled": thinks, "adaptive": thinks}
    thinking_types |= {"disabled": chats, "between_tools": chats}
    edits = {"clear_thinking_20251015": chats, "clear_tool_uses_20250919": chats}
    return {
        **dict.fromkeys(("async_tools", "batch", "citations", "code_execution", "pdf_input"), no),
        "server_tools": no | {"code_execution": no, "web_search": no},
        "context_management": chats | edits | {"compact_20260112": no},
        "structured_outputs": chats,
        "image_input": {"supported": model.sees},
        "thinking": thinks | {"types": thinking_types},
        "effort": thinks | dict.fromkeys(("low", "medium", "high", "xhigh", "max"), thinks),
    }
