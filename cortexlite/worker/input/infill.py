"""Fill-in-the-middle (FIM) prompts, with other files of the project as context."""

from cortexlite.ipc.errors import InvalidInput
from cortexlite.worker.llama.vocabulary import Vocabulary


def fim_prompt(
    vocabulary: Vocabulary,
    prefix: list[int],
    suffix: str,
    files: list[tuple[str, str]] | None,
    room: int,
) -> list[int]:
    """The prefix and the suffix, after as many of `files` as keep the prompt within `room`."""
    if vocabulary.fim is None:
        param = "suffix" if files is None else "input_suffix"
        raise InvalidInput(
            f"'{param}' needs fill-in-the-middle tokens, and this model has none.", param
        )
    before, after, middle = vocabulary.fim
    tokens = [before, *prefix, after, *vocabulary.encode(suffix), middle]
    return _extra_files(vocabulary, files, room - len(tokens)) + tokens if files else tokens


def _extra_files(vocabulary: Vocabulary, files: list[tuple[str, str]], room: int) -> list[int]:
    """As many of the last files as fit, laid out as Qwen2.5-Coder's report describes."""

    def heading(marker: int | None, name: str) -> list[int]:
        return [] if marker is None else [marker, *vocabulary.encode(f"{name}\n")]

    opening = heading(vocabulary.fim_repository, "project")
    tokens = heading(vocabulary.fim_file, "current")
    for name, text in reversed(files):
        if vocabulary.too_many_tokens(name + text, room):
            break
        separator = heading(vocabulary.fim_file, name) or vocabulary.encode("\n\n")
        file = separator + vocabulary.encode(text)
        if len(opening) + len(file) + len(tokens) > room:
            break
        tokens = file + tokens
    return opening + tokens if len(opening) + len(tokens) <= room else []
