"""The log: one line for each request, for people or as JSON."""

import json
import logging
import re
from datetime import UTC, datetime

from cortexlite.ipc.errors import CortexliteError, InvalidInput, NotFound

_NAME = re.compile(r"[\w./:\[\]-]{1,80}", re.ASCII)  # of a field or a model
_NEEDS_NO_QUOTES = re.compile(r"[\w./:-]+", re.ASCII)
# A quotation, even an unclosed one. Group 1 is the quote mark, and group 2 the text.
_QUOTED = re.compile(r"""(?<!\w)(['"`])((?:\\.|.)*?)(?:\1(?!\w)|$)""")


def redacted_reason(error: CortexliteError) -> str:
    """An error's message, without the parts that may quote a prompt.

    Those are everything after a colon, and each quotation that does not look like a name.
    """
    if not isinstance(error, InvalidInput | NotFound):
        return error.message[:500]
    opening = re.split(r": |\n", error.message)[0]
    return _QUOTED.sub(
        lambda quote: quote[0] if _NAME.fullmatch(quote[2]) else "...", opening[:300]
    )


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": super().format(record),
        }
        return json.dumps(line | getattr(record, "fields", {}))


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # A path is the client's text, so anything unusual in it is escaped.
        fields = " ".join(
            f"{name}={value if _NEEDS_NO_QUOTES.fullmatch(str(value)) else json.dumps(value)}"
            for name, value in getattr(record, "fields", {}).items()
        )
        return f"{self.formatTime(record, '%H:%M:%S')} {fields or super().format(record)}"


def configure_logging(*, as_json: bool, verbose: bool) -> None:
    handler = logging.StreamHandler()  # to stderr
    handler.setFormatter(_JsonFormatter() if as_json else _TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    # uvicorn warns twice about each request that offers an upgrade, though ignoring it is correct.
    logging.getLogger("uvicorn.error").addFilter(
        lambda record: not re.search("upgrade request|WebSocket", str(record.msg))
    )
    logging.getLogger("cortexlite").setLevel(logging.DEBUG if verbose else logging.INFO)
