"""The requests of /api/create and /api/copy. Neither can name a path."""

from typing import Any

from msgspec import field

from cortexlite.ipc.errors import InvalidInput
from cortexlite.models.catalog_file import Table
from cortexlite.models.modelfile import set_parameter
from cortexlite.protocols.decoding import Unsupported, refuse_unsupported, unsupported
from cortexlite.protocols.ollama.models import NamedModel
from cortexlite.protocols.spelling import AnyCase

_FILES = ("files", "adapters", "draft_files", "modelfile", "path")
_UNSUPPORTED: dict[str, Any] = {
    "template": [""],
    "messages": [[]],
    "renderer": [""],
    "parser": [""],
    "remote_host": [""],
}


class CreateRequest(NamedModel):
    source: str | None = field(default=None, name="from")
    system: str | None = None
    parameters: dict[str, Any] | None = None
    quantize: str | None = None
    quantization: str | None = None  # the older spelling
    stream: bool | None = None
    files: Unsupported = None
    adapters: Unsupported = None
    draft_files: Unsupported = None
    modelfile: Unsupported = None
    path: Unsupported = None
    template: Unsupported = None
    messages: Unsupported = None
    renderer: Unsupported = None
    parser: Unsupported = None
    remote_host: Unsupported = None

    def to_entry(self) -> tuple[str, Table]:
        """The name of its source, and its own keys."""
        for name in _FILES:
            if getattr(self, name):
                raise unsupported(name, "Run 'cortexlite create' on the server's machine.")
        refuse_unsupported(self, _UNSUPPORTED)
        if not self.source:
            raise InvalidInput("'from' is missing.", "from")
        table: Table = {"system": self.system} if self.system else {}
        for name, value in (self.parameters or {}).items():
            if value is not None and not set_parameter(table, name, value) and name == "seed":
                raise unsupported("parameters.seed", "Send it with each request.")
        return self.source, table


class CopyRequest(AnyCase):
    source: str
    destination: str
