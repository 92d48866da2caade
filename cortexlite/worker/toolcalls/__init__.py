"""Each model family's format for tool calls and reasoning, with its grammar and parser."""
