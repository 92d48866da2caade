"""The heaviest chat request of each kind that the limits allow, and a server to send them to."""

import json
from contextlib import contextmanager
from random import Random

from cortexlite.ipc import limits
from tests.kit.images import blank_png, parts, plain, saved
from tests.kit.llama_source import fetched
from tests.kit.server import CHAT, Running, user

SLOWEST_TEMPLATE = "google-gemma-4-31B-it"  # it scans all messages for each one
TEXT, SEEING, CONTEXT = "slowest-template", "smolvlm-256m", 8192
SMALL = {"messages": user("Hi"), "max_tokens": 16, "ignore_eos": True, "temperature": 0}


@contextmanager
def serving(folder, **options):
    template = (fetched() / f"models/templates/{SLOWEST_TEMPLATE}.jinja").read_text("utf-8")
    entry = f"[models.{TEXT}]\nsource = '{CHAT}'\ntemplate = {json.dumps(template)}\n"
    (catalog := folder / "heavy.toml").write_text(entry, "utf-8")
    flags = ["--catalog", catalog, f"--context={CONTEXT}", "--cache-memory=0"]
    with Running(TEXT, SEEING, *flags, "--cache-dir", folder / "cache", **options) as server:
        yield server


def _turns(count, text):
    roles = ["assistant", "user"] if count % 2 == 0 else ["user", "assistant"]
    return {"messages": [{"role": roles[n % 2], "content": text} for n in range(count)]}


def _schema(schema):
    wrapper = {"name": "largest", "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": wrapper}}


def _words(count, letters=12):
    random = Random(0)
    return ["".join(random.choices("abcdefghij", k=letters)) for _ in range(count)]


def _object(count):
    return {"type": "object", "properties": {name: {"type": "string"} for name in _words(count)}}


def _tools():
    functions = ({"name": name, "parameters": _object(50)} for name in _words(limits.TOOLS))
    return {"tools": [{"type": "function", "function": function} for function in functions]}


def _images(*pictures):
    return {"model": SEEING, "messages": user(parts(*pictures, "What is this?"))}


def _heaviest_file():
    file = saved(plain("red", (6000, 4000)), "JPEG")
    return file + bytes(limits.MEDIA_BYTES - 4 - len(file))


_KINDS = {
    "3,001 short messages": lambda: _turns(3001, "a"),
    "The most messages": lambda: _turns(limits.MESSAGES, "a"),
    "The most messages and bytes": lambda: _turns(limits.MESSAGES, "word " * 325),
    "A prompt that fills the context": lambda: {"messages": user(" a" * (CONTEXT - 60))},
    "The most tools": _tools,
    "The longest enum": lambda: _schema({"enum": _words(limits.SCHEMA_BYTES // 16)}),
    "The most optional properties": lambda: _schema(_object(limits.OPTIONAL_PROPERTIES)),
    "The most properties": lambda: _schema(_object(19_000) | {"required": _words(19_000)}),
    "The largest PNG": lambda: _images(blank_png(9800, 9800)),
    "The heaviest image file": lambda: _images(_heaviest_file()),
    "The most images": lambda: _images(*(plain((n, 0, 0), (3000, 3000)) for n in range(100))),
}
KINDS = list(_KINDS)
_SOON_OVER = ("The most tools", "The most optional properties")  # as soon as a small chat is
SLOW_KINDS = [kind for kind in KINDS if kind not in _SOON_OVER]


def body(kind):
    return {"model": TEXT, "messages": user("Answer."), "max_tokens": 16} | _KINDS[kind]()
