"""cortexlite run: a chat in the terminal, or one answer."""

import codecs
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from cortexlite.cli.load_flags import LoadFlags
from cortexlite.cli.options import Catalogs, Folders, flag, model_argument
from cortexlite.cli.output import say
from cortexlite.cli.remote import Remote
from cortexlite.ipc.errors import InvalidInput


def run(
    *,
    model: Annotated[str, model_argument("A model, a path, owner/repo[:QUANT] or a saved chat.")],
    prompt: Annotated[
        list[str] | None, typer.Argument(help="Answer this and exit. Piped text is added to it.")
    ] = None,
    system: Annotated[str | None, flag("--system", "A system prompt.")] = None,
    image: Annotated[
        list[Path] | None,
        flag("--image", "An image to ask about. A path in the prompt works too.", metavar="FILE"),
    ] = None,
    temperature: Annotated[
        float | None, flag("--temperature", "0 is greedy.", min=0, max=2)
    ] = None,
    max_tokens: Annotated[
        int | None, flag("--max-tokens", "The longest reply.", min=1, metavar="N")
    ] = None,
    output_format: Annotated[
        str | None,
        flag("--format", "'json', or a JSON Schema or its file.", metavar="json|SCHEMA"),
    ] = None,
    verbose: Annotated[bool, flag("--verbose", "Show each reply's speeds.")] = False,
    catalog: Catalogs = None,
    models_dir: Folders = None,
    load: LoadFlags,
    remote: Remote,
) -> None:
    """Chat with a model, fetching it first if need be.

    A running server that has the model is used, unless a flag here says how to load it.
    """
    from cortexlite.cli.chat import saved_chats
    from cortexlite.cli.chat.client import ChatClient
    from cortexlite.cli.chat.commands import converse
    from cortexlite.cli.chat.session import ChatSession, output_schema

    piped = "" if sys.stdin.isatty() else _decode(sys.stdin.buffer.read())
    typed = " ".join(prompt or [])
    if not (typed or piped.strip() or sys.stdin.isatty()):
        raise InvalidInput("There is no prompt, as an argument or on stdin.")
    given = {"temperature": temperature, "max_tokens": max_tokens}
    settings: dict[str, object] = {key: value for key, value in given.items() if value is not None}
    if output_format:
        settings["response_format"] = output_schema(output_format)
    with closing(ChatClient(catalog or [], models_dir or [], load.typed(), remote)) as client:
        chat = saved_chats.SavedChat(saved_chats.VERSION, model)
        if saved_chats.exists(model) and not client.knows(model):
            chat = saved_chats.load(model) or chat
        client.open(chat.model, None if load.context else chat.context)
        settings = chat.settings | settings
        conversation = ChatSession(client, system or chat.system, settings, verbose=verbose)
        conversation.turns = chat.messages
        if chat.messages:
            say(f"Going on from {len(chat.messages)} saved messages, with {client.name}.")
        conversation.attach(image or [])
        if typed or piped.strip():
            conversation.ask(typed, piped.strip())
        else:
            converse(conversation)


def _decode(piped: bytes) -> str:
    if piped.startswith(codecs.BOM_UTF16_LE):  # as Windows PowerShell writes a file
        return piped.decode("utf-16", "replace")
    try:
        return piped.decode("utf-8-sig")
    except UnicodeDecodeError:
        say("The piped text is not UTF-8, so some of its letters were replaced.")
        return piped.decode("utf-8-sig", "replace")
