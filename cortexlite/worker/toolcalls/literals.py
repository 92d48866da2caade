"""Arguments that are written as one value."""

import json
from contextlib import suppress
from dataclasses import dataclass

from cortexlite.ipc.jobs import Tool
from cortexlite.worker.constraints.lark import Rules
from cortexlite.worker.output.scanner import Reading, Scanner
from cortexlite.worker.toolcalls import pattern
from cortexlite.worker.toolcalls.argument_grammar import arguments_rule
from cortexlite.worker.toolcalls.notation import JSON, Notation, read_value


@dataclass(frozen=True)
class LiteralArguments:
    notation: Notation = JSON

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.notation.quote,)

    def rule(self, rules: Rules, tool: Tool) -> str:
        return arguments_rule(rules, tool, self.notation)

    def read(self, scanner: Scanner, tool: Tool, tail: str) -> Reading[None]:
        if self.notation == JSON:
            yield from scanner.stream_json_object("arguments")
        else:
            yield from read_value(scanner)
        yield from scanner.match(pattern.regex(tail))

    def write(self, arguments: str) -> str:
        return self.notation.spell(parse_arguments(arguments), outermost=True)


def parse_arguments(text: str) -> dict[str, object]:
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(text), dict):
            return parsed
    return {}  # as for a call that the limit cut short
