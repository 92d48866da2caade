"""Tools that Anthropic defines and the client runs. A request has only their type and name.

Claude knows their arguments by training. Any other model has to be given a description and a
schema. The arguments' names are the ones that the clients' handlers read.
"""

from typing import NamedTuple

from cortexlite.protocols.chat_checks import Schema


class ClientTool(NamedTuple):
    description: str
    parameters: Schema


def _text(description: str) -> Schema:
    return {"type": "string", "description": description}


_FILE_COMMANDS = ["view", "create", "str_replace", "insert"]
_FILE_ARGUMENTS = {
    "path": _text("The absolute path of the file or folder."),
    "view_range": {
        "type": "array",
        "items": {"type": "integer"},
        "minItems": 2,
        "maxItems": 2,
        "description": "For view: the first and last line, from 1. A last line of -1 is the end.",
    },
    "file_text": _text("For create: the whole text of the file."),
    "old_str": _text("For str_replace: the exact text to replace. It must occur once."),
    "new_str": _text("For str_replace: the text to put in its place."),
    "insert_line": {"type": "integer", "description": "For insert: the line to add text after."},
}
_INSERT_TEXT = {"insert_text": _text("For insert: the text to add.")}
_INSERT_NEW_STR = {"new_str": _text("For str_replace and insert: the new text.")}
_RENAME = {
    "old_path": _text("For rename, in place of path: the path that it has."),
    "new_path": _text("For rename: the path that it gets."),
}


def _file_schema(more_commands: list[str], more_arguments: Schema, required: list[str]) -> Schema:
    command = {"type": "string", "enum": _FILE_COMMANDS + more_commands}
    properties = {"command": command} | _FILE_ARGUMENTS | more_arguments
    return {"type": "object", "properties": properties, "required": required}


def _editor(more_commands: list[str], more_arguments: Schema) -> ClientTool:
    return ClientTool(
        "View a file or a folder, create a file, or edit one by replacing or inserting text.",
        _file_schema(more_commands, more_arguments, ["command", "path"]),
    )


_BASH = ClientTool(
    "Run a command in a bash shell, which keeps its state between calls.",
    {
        "type": "object",
        "properties": {
            "command": _text("The command to run."),
            "restart": {"type": "boolean", "description": "Restart the shell, and run nothing."},
        },
    },
)
_MEMORY = ClientTool(
    "Keep notes in files under /memories, which outlast this conversation. View /memories before "
    "you begin a task, and record your progress there.",
    _file_schema(["delete", "rename"], _INSERT_TEXT | _RENAME, ["command"]),
)

CLIENT_TOOLS = {
    "bash_20241022": _BASH,
    "bash_20250124": _BASH,
    "text_editor_20241022": _editor(["undo_edit"], _INSERT_NEW_STR),
    "text_editor_20250124": _editor(["undo_edit"], _INSERT_NEW_STR),
    "text_editor_20250429": _editor([], _INSERT_NEW_STR),
    "text_editor_20250728": _editor([], _INSERT_TEXT),
    "memory_20250818": _MEMORY,
}
"""By the type that a request gives."""
