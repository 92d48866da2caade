"""The interactive prompt and its slash commands, which follow Ollama's."""

import importlib
import json
import os
import shlex
import sys
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from cortexlite.cli.chat import saved_chats
from cortexlite.cli.chat.images import mentions
from cortexlite.cli.chat.session import ChatSession, output_schema
from cortexlite.cli.output import print_table, printable, say
from cortexlite.home import home
from cortexlite.ipc.errors import CortexliteError, InvalidInput, did_you_mean
from cortexlite.ipc.jobs import StopList
from cortexlite.protocols.openai.options import OpenAISampling

_QUOTES = '"""'
_HISTORY_LINES = 1000
_CTRL_D = "\x04"
_HELP = f"""\
/set system TEXT            The system prompt
/set parameter NAME VALUE   Such as temperature, seed, stop, num_predict or num_ctx
/set format json|SCHEMA     Constrain the replies, until /set noformat
/set think [EFFORT]         Or nothink. Also verbose or quiet, and history or nohistory.
/show info                  Or system, parameters, template or license
/save NAME                  Keep this chat, with its model and settings
/load NAME                  A saved chat, or another model
/clear                      Start afresh
/bye                        Leave, as Ctrl-D does. Ctrl-C cuts a reply.
{_QUOTES}                         Begin or end a message of several lines"""


class _Parameters(OpenAISampling, kw_only=True, forbid_unknown_fields=True):
    seed: int | None = None
    stop: StopList | None = None
    max_tokens: int | None = None
    num_ctx: Annotated[int, msgspec.Meta(ge=2)] | None = None


class _History:
    """Reads lines, and keeps their history across runs. Windows has no readline, so it cannot."""

    def __init__(self) -> None:
        self.on = True
        self._path = home() / "history"
        self._readline: Any = None
        if sys.platform == "win32":  # its console edits lines. pyreadline3 lacks calls used here.
            return
        with suppress(ImportError, OSError):
            self._readline = readline = importlib.import_module("readline")
            readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is then one message
            readline.set_history_length(_HISTORY_LINES)
            readline.read_history_file(str(self._path))

    def read(self, prompt: str) -> str:
        if self._readline:
            self._readline.set_auto_history(self.on)
        line = input(prompt)
        if line == _CTRL_D:  # Windows's console takes it for a letter
            raise EOFError
        if self._readline and self.on and line.strip():
            with suppress(OSError):
                home().mkdir(parents=True, exist_ok=True)
                self._path.touch(mode=0o600)
                self._readline.write_history_file(str(self._path))
        return line


def converse(session: ChatSession) -> None:
    history = _History()
    say("Send a message, or /? for help.")
    while True:
        try:
            text, quoted = _read_input(history)
            command = next(iter(text.split()), "")
            if command in ("/bye", "/exit", "/quit") and not quoted:
                return
            # A message may also start with a slash, as the path of an image.
            paths = tuple(mention.spelling for mention in mentions(text))
            if text.startswith("/") and not quoted and not text.startswith(paths):
                _run_command(session, history, command, text[len(command) :].strip())
            elif text:
                session.ask(text)
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return
        except CortexliteError as error:
            say(f"Error: {error.message}")


def _read_input(history: _History) -> tuple[str, bool]:
    """Read a message or a command. The flag is true for a message in triple quotes."""
    text = history.read(">>> ").strip()
    head, quotes, text = text.partition(_QUOTES)
    if not quotes or head.split() not in ([], ["/set", "system"]):
        return head + quotes + text, False
    while not text.rstrip().endswith(_QUOTES):
        text += "\n" + history.read("... ")
    return head + text.rstrip().removesuffix(_QUOTES).strip("\n"), not head


def _run_command(session: ChatSession, history: _History, command: str, rest: str) -> None:
    client = session.client
    if command in ("/?", "/help") or (command in ("/set", "/show") and not rest):
        say(_HELP)
    elif command == "/clear" and rest:
        raise InvalidInput("/clear takes nothing after it, so the chat was kept.")
    elif command == "/clear":
        session.turns = []
        say("Cleared the chat.")
    elif command == "/set":
        what, *value = rest.split(maxsplit=1)
        if what == "parameter":
            say(_set_parameter(session, "".join(value)))
        else:
            _set(session, history, what, "".join(value))
            say(f"Set {what}.")
    elif command == "/show":
        _show(session, rest)
    elif command in ("/save", "/load") and not rest:
        raise InvalidInput(f"Give a name: {command} NAME.")
    elif command == "/save":
        # os.path, because pathlib would raise for a model name that is too long to be a path.
        model = os.path.abspath(client.given) if os.path.exists(client.given) else client.given  # noqa: PTH100, PTH110
        chat = saved_chats.SavedChat(
            saved_chats.VERSION,
            model,
            session.system,
            session.settings,
            session.turns,
            client.context,
        )
        say(f"Saved to {saved_chats.save(rest, chat)}")
        if client.knows(rest):
            say(f"A model has that name too, so only '/load {rest}' goes on from here.")
        else:
            say(f"To go on from here: cortexlite run {shlex.quote(rest)}")
    elif command == "/load":
        saved = saved_chats.load(rest) or saved_chats.SavedChat(saved_chats.VERSION, rest)
        if (saved.model, saved.context) != (client.given, client.context):
            client.open(saved.model, saved.context)
        session.system, session.settings = saved.system, saved.settings
        session.turns = saved.messages
        say(f"Loaded {client.name}, with {len(saved.messages)} messages.")
    else:
        near = did_you_mean(command, ["/set", "/show", "/save", "/load", "/clear", "/bye", "/help"])
        raise InvalidInput(
            f"{command} is not a command, and was not sent.{near} /? lists them. To send it, put "
            f"it in {_QUOTES}."
        )


def _set(session: ChatSession, history: _History, what: str, value: str) -> None:
    settings = session.settings
    if what == "system":
        session.system = value or None
    elif what == "format":
        settings["response_format"] = output_schema(value)
    elif what == "think" and value in ("", "low", "medium", "high"):
        if not session.client.thinks:
            say(f"{session.client.name}'s template shows no thinking, so this may change nothing.")
        settings["reasoning_effort"] = value or "medium"
    elif value:
        raise InvalidInput(f"'{what} {value}' cannot be set. /? lists what can.")
    elif what == "noformat":
        settings.pop("response_format", None)
    elif what == "nothink":
        settings["reasoning_effort"] = "none"
    elif what in ("verbose", "quiet"):
        session.verbose = what == "verbose"
    elif what in ("history", "nohistory"):
        history.on = what == "history"
    else:
        raise InvalidInput(f"'{what}' cannot be set. /? lists what can.")


def _set_parameter(session: ChatSession, given: str) -> str:
    """Returns a sentence on what it did."""
    try:
        # \n becomes a line break, and every other backslash is kept.
        typed, *values = shlex.split(given.replace("\\", "\\\\").replace("\\\\n", "\n"))
        name = "max_tokens" if typed == "num_predict" else typed
        listed = name in ("stop", "dry_sequence_breakers")
        parsed = msgspec.convert(
            {name: values if listed else " ".join(values)}, _Parameters, strict=False
        )
    except ValueError as error:
        names = ", ".join(_Parameters.__struct_fields__).replace("max_tokens", "num_predict")
        raise InvalidInput(f"{error}. Give NAME VALUE, with one of: {names}.") from None
    value = getattr(parsed, name)
    if name == "num_ctx":
        session.client.open(session.client.given, value)
    else:
        session.settings[name] = value
    return f"Set {typed} to {json.dumps(value, ensure_ascii=False)}."


def _show(session: ChatSession, what: str) -> None:
    shown = session.client.call("/api/show", {})
    if what == "info":
        details = shown["details"]
        print_table(
            [
                ("model", session.client.name),
                ("architecture", details["family"]),
                ("parameters", details["parameter_size"]),
                ("quantisation", details["quantization_level"]),
                ("context", shown["parameters"].split()[1]),  # the first line is num_ctx
                ("capabilities", ", ".join(shown["capabilities"])),
            ]
        )
    elif what == "parameters":
        values = dict(line.split(maxsplit=1) for line in shown["parameters"].splitlines())
        values |= {name: json.dumps(value) for name, value in session.settings.items()}
        print_table(list(values.items()))
    elif what in ("system", "template", "license"):
        text = session.system if what == "system" and session.system else shown[what]
        print(printable(text or f"There is no {what}."))
    else:
        raise InvalidInput("/show takes info, system, parameters, template or license.")
