"""Tool-call formats: how each model family writes its calls and its reasoning.

A format is chosen from the chat template. It supplies the grammar that holds a reply to the
request's tools, and the parser that splits the reply into reasoning, content and calls.

To add a format:

1. Add a row to `FORMATS` in families.py, above any row that its template would also match. Most
   rows are a `MarkupFormat`, which gets its grammar and its parser from a few patterns. If
   patterns cannot describe the format, subclass `ToolFormat`, as harmony.py does.
2. If the model has its own reasoning tags, add them to `_KNOWN` in thinking.py.
3. Name the family in docs/features.md. tests/worker/toolcalls/test_families.py has each of
   llama.cpp's templates write calls, and reads them back. If the template is among those, take it
   out of `GENERIC` there. If it is not, nothing tests your row until you add a test.

    families.py          the table of formats, and `choose_format`
    base.py              `ToolFormat`, and `ReplySpec`, which says what one reply may hold
    markup.py            the formats that patterns describe
    pattern.py           the syntax of those patterns: `$name`, `·` and `«…»`
    bare_json.py         Llama 3, and the fallback for a template with no known format
    harmony.py           gpt-oss
    argument_grammar.py  a tool's JSON Schema to grammar rules
    notation.py          values in JSON, in Python's syntax and in Gemma's
    tagged_arguments.py  arguments that are written as one tag each
    thinking.py          each family's reasoning tags
    history.py           rewrites of the messages, for templates that cannot take them as they are
"""
