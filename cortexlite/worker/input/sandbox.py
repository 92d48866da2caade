"""Runs a chat template as untrusted code: no access to Python, and bounded time and output."""

import json
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from datetime import datetime
from functools import wraps
from typing import Any, NoReturn

from jinja2 import TemplateError, Undefined, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.worker.cancellation import check_cancelled

# A field of a format string whose width is huge, or comes from an argument.
_WIDE_FIELD = re.compile(r"[%:][^%{}]{0,8}?(\d{7}|\*|\{)")
# Filters and string methods whose result grows with a number that they are given.
_WIDTH_TAKERS = frozenset(
    {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice", "tojson"}
)


class _RenderBudget(threading.local):
    """Each thread has its own, so that renders run side by side."""

    seconds = deadline = 0.0
    written = 0


class Sandbox(ImmutableSandboxedEnvironment):
    """Holds one template, with the names and settings that transformers gives to templates."""

    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self, source: str) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            optimized=False,
            undefined=_Blank,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        self._budget = _RenderBudget()
        self.globals.pop("lipsum")
        self.globals.update(raise_exception=_refuse, strftime_now=_strftime_now)
        self.filters.update(
            tojson=_to_json,
            from_json=json.loads,
            fromjson=json.loads,
            _bounded=self._bounded,
            _timed=self._timed,
        )
        for name in ("replace", "join", "format", *_WIDTH_TAKERS & self.filters.keys()):
            self.filters[name] = _checked_filter(name, self.filters[name])
        tree = _AddChecks().visit(self.parse(source))
        self._template = self.from_string(tree.set_environment(self))

    def render(self, variables: dict[str, Any]) -> str:
        # The limit grows with the chat, since some templates scan all messages for each one.
        more = limits.TEMPLATE_SECONDS_EACH * len(variables["messages"])
        self._budget.seconds = min(limits.TEMPLATE_SECONDS + more, limits.TEMPLATE_SECONDS_MOST)
        self._budget.deadline = time.thread_time() + self._budget.seconds
        self._budget.written = 0
        return self._template.render(variables)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Reading dicts and namespaces is most of a template's work, and needs no slow checks.
        if type(obj) is dict and not hasattr(dict, attribute):
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is Namespace and not attribute.startswith("_") and hasattr(obj, attribute):
            return getattr(obj, attribute)
        if type(obj) is list and attribute in ("append", "pop"):  # Kimi's templates keep a queue
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._check_time()
        method = getattr(obj, "__wrapped__", obj)  # the sandbox wraps str.format
        if isinstance(owner := getattr(method, "__self__", None), str):
            _check_growth(method.__name__, (owner, *args, *kwargs.values()))
        return super().call(context, obj, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _check_growth("format", (left,))
        elif isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            _check_size(4096 * (bits * right if operator == "**" else bits + right.bit_length()))
        elif operator == "*":
            _check_size(_size(left) * _size(right))
        return super().call_binop(context, operator, left, right)

    def _bounded(self, value: Any, written: bool = False) -> Any:
        if isinstance(value, str | list | tuple):
            _check_size(len(value))
            if written:
                self._budget.written += len(value)
                _check_size(self._budget.written // 2)  # a macro's text is written twice
        return value

    def _timed(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._check_time()
            yield item

    def _check_time(self) -> None:
        check_cancelled()
        if time.thread_time() > self._budget.deadline:
            raise InvalidInput(
                f"The chat template ran for more than {self._budget.seconds:.1f} s.", "messages"
            )


class _Blank(Undefined):
    """An undefined variable adds nothing when it is joined to text, as in llama.cpp's Jinja."""

    def __add__(self, other: Any) -> Any:
        return other

    __radd__ = __add__


class _AddChecks(NodeTransformer):
    """Passes every loop through `_timed`, and everything that builds text through `_bounded`."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _through("_timed", node.iter)
        return node

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [_through("_bounded", child, nodes.Const(True)) for child in node.nodes]
        return node

    def visit_Add(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        return _through("_bounded", node)

    visit_Concat = visit_Add


def _through(name: str, node: nodes.Node, *arguments: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, list(arguments), [], None, None, lineno=node.lineno)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _checked_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        args = tuple(list(arg) if isinstance(arg, Iterator | range) else arg for arg in args)
        own = args[1:] if hasattr(function, "jinja_pass_arg") else args
        _check_growth(name, (*own, *kwargs.values()))
        return function(*args, **kwargs)

    return checked


def _check_growth(name: str, args: tuple[Any, ...]) -> None:
    """Refuse, before it runs, a string operation whose result could be enormous."""
    match name, args:
        case "replace", (str(text), str(old), str(new), *_):
            _check_size(text.count(old) * len(new))
        case "join", (list(items) | tuple(items), str(glue), *_) | (str(glue), list(items), *_):
            _check_size(
                sum(len(glue) + len(item if isinstance(item, str) else "") for item in items)
            )
        case "format" | "format_map", (str(pattern), *_) if _WIDE_FIELD.search(pattern):
            _too_long()
        case _ if name in _WIDTH_TAKERS:
            _check_size(1024 * max((arg for arg in args[1:] if isinstance(arg, int)), default=0))


def _size(value: Any) -> int:
    return value if isinstance(value, int) else len(value) if isinstance(value, Sized) else 1


def _check_size(size: int) -> None:
    if size > limits.TEMPLATE_CHARS:
        _too_long()


def _too_long() -> NoReturn:
    raise InvalidInput(
        f"The chat template wrote more than {limits.TEMPLATE_CHARS} characters.", "messages"
    )


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    now = datetime.now()
    if sys.platform == "win32":  # which spells %-d as %#d, and takes only the code page's letters
        return re.sub("%-?[!-~]", lambda field: now.strftime(field[0].replace("-", "#")), pattern)
    return now.strftime(pattern)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own, it keeps the keys' order and does not escape HTML."""
    value = None if isinstance(value, Undefined) else value
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
