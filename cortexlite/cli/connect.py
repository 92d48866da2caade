"""cortexlite connect: the settings that point another program at this server."""

import json
import os
import re
import shlex
import sys
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import typer

from cortexlite.cli.options import flag
from cortexlite.cli.output import printable, say
from cortexlite.cli.remote import NoServer, Remote
from cortexlite.ipc.errors import InvalidInput, NotFound, did_you_mean
from cortexlite.models.library import Library
from cortexlite.pool.sizing import wanted_context

Program = Literal[
    "codex",
    "opencode",
    "claude-code",
    "open-webui",
    "continue",
    "pydantic-ai",
    "litellm",
    "llamaindex",
    "ai-sdk",
]
_AGENT_CONTEXT = 24_000  # a coding agent's instructions and tools alone take about half of it
_CLAUDE_CODE_CONTEXT = 65_536  # it keeps room for a reply and a summary, beside its own prompt
_HOUR_MS = 3_600_000


class Target(NamedTuple):
    url: str
    key: str
    model: str
    context: int

    @property
    def max_output(self) -> int:
        return self.context // 4

    def fill(self, template: str) -> str:
        """Fill in a snippet. JSON's quoting also suits TOML, YAML, Python and JavaScript."""
        texts = {"url": f"{self.url}/v1", "key": self.key, "model": self.model}
        quoted = {name: json.dumps(text, ensure_ascii=False) for name, text in texts.items()}
        return template.format(**quoted, context=self.context, max_output=self.max_output)


def connect(
    program: Annotated[Program, typer.Argument(help="The program to set up.", show_default=False)],
    model: Annotated[
        str | None,
        flag("--model", "Default: a loaded chat model, or else the first.", metavar="MODEL"),
    ] = None,
    *,
    remote: Remote,
) -> None:
    """Print the settings that point a program at this server. No file is changed."""
    try:
        cards = remote.call("models")["data"]
    except NoServer as error:
        say(f"{error.message} These settings are for its defaults.")
        cards = _installed_cards()
    card = _choose_model([card for card in cards if "chat" in card["capabilities"]], model)
    target = Target(remote.url, remote.api_key or "none", card["id"], card["context_length"])
    instructions, settings = _PROGRAMS[program]
    if program in ("codex", "opencode", "claude-code") and target.context < _AGENT_CONTEXT:
        say(
            f"A context of {target.context} tokens is too small for {program}'s own prompt. "
            "Serve with a larger --context, or take a model that was trained for more."
        )
    elif program == "claude-code" and target.context < _CLAUDE_CODE_CONTEXT:
        say(
            f"A context of {target.context} tokens leaves Claude Code little room: its own prompt "
            f"has about 12,000. Serve with --context {_CLAUDE_CODE_CONTEXT}, or start it as "
            "'claude --bare', whose prompt has about 1,100."
        )
    say(instructions)  # on stderr, so that stdout can go straight into a file
    print(printable(target.fill(settings) if isinstance(settings, str) else settings(target)))


def _installed_cards() -> list[dict[str, Any]]:
    return [
        {"id": m.name, "capabilities": m.capabilities, "context_length": wanted_context(m, None)}
        for m in Library().installed()
        if m.servable
    ]


def _choose_model(cards: list[dict[str, Any]], name: str | None) -> dict[str, Any]:
    if not cards:
        raise InvalidInput("There is no chat model. 'cortexlite list --all' shows some to pull.")
    if name is None:
        return max(cards, key=lambda card: bool(card.get("loaded")))
    for card in cards:
        if name.lower() in (card["id"].lower(), card["id"].lower().removesuffix(":latest")):
            return card
    names = [card["id"] for card in cards]
    raise NotFound(f"There is no chat model {name!r}.{did_you_mean(name, names)}")


def _exports(**variables: object) -> str:
    if sys.platform == "win32" and "SHELL" not in os.environ:  # Git Bash sets it
        return "\n".join(f"$env:{name} = {_for_powershell(v)}" for name, v in variables.items())
    return "\n".join(f"export {name}={shlex.quote(str(v))}" for name, v in variables.items())


def _for_powershell(value: object) -> str:
    """PowerShell takes curly quotes for straight ones too. Each is escaped by doubling it."""
    return "'" + re.sub("(['‘’‚‛])", r"\1\1", str(value)) + "'"


_CODEX = """\
model = {model}
model_provider = "cortexlite"
model_context_window = {context}

[model_providers.cortexlite]
name = "cortexlite"
base_url = {url}
wire_api = "responses"
experimental_bearer_token = {key}
stream_idle_timeout_ms = 3600000  # on a CPU, a long first prompt takes minutes"""


def _opencode(target: Target) -> str:
    limit = {"context": target.context, "output": target.max_output}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "cortexlite",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": target.key},
        "models": {target.model: {"tool_call": True, "limit": limit}},
    }
    settings = {"model": f"cortexlite/{target.model}", "provider": {"cortexlite": provider}}
    return json.dumps(settings, indent=2)


def _claude_code(target: Target) -> str:
    tiers = ("OPUS", "SONNET", "HAIKU")
    return _exports(
        ANTHROPIC_BASE_URL=target.url,
        ANTHROPIC_AUTH_TOKEN=target.key,
        ANTHROPIC_MODEL=target.model,
        **{f"ANTHROPIC_DEFAULT_{tier}_MODEL": target.model for tier in tiers},
        CLAUDE_CODE_MAX_CONTEXT_TOKENS=target.context,
        CLAUDE_CODE_MAX_OUTPUT_TOKENS=target.max_output,
        # It would give up on a prefill after ten minutes, which a large model on a CPU can take.
        API_TIMEOUT_MS=_HOUR_MS,
        CLAUDE_STREAM_IDLE_TIMEOUT_MS=_HOUR_MS,
    )


def _open_webui(target: Target) -> str:
    return _exports(
        OPENAI_API_BASE_URL=f"{target.url}/v1",
        OPENAI_API_KEY=target.key,
        DEFAULT_MODELS=target.model,
    )


_CONTINUE = """\
name: cortexlite
version: 1.0.0
schema: v1
models:
  - name: {model}
    provider: openai
    model: {model}
    apiBase: {url}
    apiKey: {key}
    capabilities: [tool_use]
    defaultCompletionOptions:
      contextLength: {context}
      maxTokens: {max_output}"""


_PYDANTIC_AI = """\
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

provider = OpenAIProvider(base_url={url}, api_key={key})
agent = Agent(OpenAIChatModel({model}, provider=provider))  # its context is {context}"""


_LITELLM = """\
from functools import partial

import litellm

model = "openai/" + {model}
facts = {{"litellm_provider": "openai", "max_input_tokens": {context}}}
litellm.register_model({{model: facts}})
complete = partial(litellm.completion, model=model, api_base={url}, api_key={key})"""


_LLAMAINDEX = """\
from llama_index.llms.openai_like import OpenAILike

llm = OpenAILike(
    model={model},
    api_base={url},
    api_key={key},
    context_window={context},
    is_chat_model=True,
    is_function_calling_model=True,
)"""


_AI_SDK = """\
import {{ createOpenAICompatible }} from "@ai-sdk/openai-compatible";

const cortexlite = createOpenAICompatible({{
  name: "cortexlite",
  baseURL: {url},
  apiKey: {key},
  includeUsage: true,
  supportsStructuredOutputs: true,
}});
export const model = cortexlite({model}); // its context is {context}"""


# Each program's instructions, and its settings as a template for `Target.fill` or a function.
_PROGRAMS: dict[Program, tuple[str, str | Callable[[Target], str]]] = {
    "codex": ("Put this at the top of ~/.codex/config.toml:", _CODEX),
    "opencode": ("Put this in opencode.json, or in ~/.config/opencode/opencode.json:", _opencode),
    "claude-code": ("Run this in the shell that will start claude:", _claude_code),
    "open-webui": (
        "Run this before Open WebUI's first start, or add the connection in its admin settings:",
        _open_webui,
    ),
    "continue": ("Put this in ~/.continue/config.yaml:", _CONTINUE),
    "pydantic-ai": ("After pip install 'pydantic-ai-slim[openai]':", _PYDANTIC_AI),
    "litellm": ("After pip install litellm:", _LITELLM),
    "llamaindex": ("After pip install llama-index-llms-openai-like:", _LLAMAINDEX),
    "ai-sdk": ("After npm install ai @ai-sdk/openai-compatible:", _AI_SDK),
}
