"""Tells from a chat template which format its model writes tool calls in."""

import re

from cortexlite.worker.toolcalls.base import ToolFormat
from cortexlite.worker.toolcalls.families import FAMILIES
from cortexlite.worker.toolcalls.generic import Generic
from cortexlite.worker.toolcalls.harmony import Harmony
from cortexlite.worker.toolcalls.llama3 import Llama3

_FORMATS = (Harmony(), *FAMILIES, Llama3(), Generic())


def choose_format(evidence: str) -> ToolFormat:
    """The first format whose detect_by are all in a template, or in a call that it has rendered."""
    return next(f for f in _FORMATS if all(re.search(sign, evidence) for sign in f.detect_by))
