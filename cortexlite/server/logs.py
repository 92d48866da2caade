"""The log: one line for each request, for people or as JSON."""

import json
import logging
import re
import sys
from datetime import UTC, datetime

from cortexlite.ipc.errors import CortexliteError, InvalidInput, NotFound

_NAME = re.compile(r"[\w./:\[\]-]{1,80}", re.ASCII)
_BARE = re.compile(r"[\w./:-]+", re.ASCII)


def redacted_reason(error: CortexliteError) -> str:
    """Its message without what it may quote of a request: all after a colon, and all in quotes
    that is not shaped like the name of a field or a model."""
    if not isinstance(error, InvalidInput | NotFound):
        return error.message[:500]
    opening = re.split(r": |\n", error.message)[0]
    quoted = r"""(?<!\w)(['"`])((?:\\.|.)*?)(?:\1(?!\w)|$)"""
    return re.sub(quoted, lambda q: q[0] if _NAME.fullmatch(q[2]) else "...", opening[:300])


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        when, message = datetime.fromtimestamp(record.created, UTC), super().format(record)
        if self._as_json:
            time, level = when.isoformat(timespec="milliseconds"), record.levelname.lower()
            return json.dumps({"time": time, "level": level, "message": message, **fields})
        # A path is the client's text, so anything unusual in it is escaped.
        pairs = (
            f"{k}={v if _BARE.fullmatch(str(v)) else json.dumps(v)}" for k, v in fields.items()
        )
        return f"{when.astimezone():%H:%M:%S} {' '.join(pairs) or message}"


def configure_logging(*, as_json: bool, verbose: bool) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(as_json))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    # uvicorn warns twice about each offer of an upgrade, which is rightly ignored.
    logging.getLogger("uvicorn.error").addFilter(
        lambda record: not re.search("upgrade request|WebSocket", str(record.msg))
    )
    logging.getLogger("cortexlite").setLevel(logging.DEBUG if verbose else logging.INFO)
