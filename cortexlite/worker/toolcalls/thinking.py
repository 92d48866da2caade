"""Each family's tags around its reasoning, and whether a prompt ends inside them."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Thinking:
    open: str
    close: str
    begun: bool = False  # the prompt has opened the block already
    section: bool = False  # `close` also ends other sections of a reply

    def after_prompt(self, prompt: str) -> "Thinking | None":
        """The state at the start of a new turn. None if the template has closed the block."""
        end = prompt.rstrip()
        closed = end.endswith(self.open + self.close if self.section else self.close)
        return None if closed else replace(self, begun=end.endswith(self.open))

    def within_message(self, message: str) -> "Thinking | None":
        """The state when the reply continues this message. None if that has no open block."""
        inside = message.rfind(self.open) > message.rfind(self.close)
        return replace(self, begun=True) if inside else None

    def empty_block(self) -> str:
        """Text to add to a prompt, so that the model finds its thinking closed and empty."""
        if self.section:
            return self.close if self.begun else self.open + self.close
        return ("" if self.begun else self.open + "\n") + f"\n{self.close}\n\n"


_KNOWN = (
    Thinking("<seed:think>", "</seed:think>"),
    Thinking("<mm:think>", "</mm:think>"),
    Thinking("<|channel>thought", "<channel|>"),
    Thinking("<|START_THINKING|>", "<|END_THINKING|>"),
    Thinking("<ifm|think>", "</ifm|think>"),
    Thinking("<think:opensource>", "</think:opensource>"),
    Thinking("<|open|>think<|sep|>", "<|close|>think<|sep|>", section=True),
    Thinking("<|content_thinking|>", "<|end_message|>", section=True),
    Thinking("to=self<|message|>", "<|eom|>", section=True),
    Thinking("<|think|>", "<|end|>", section=True),
    Thinking("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<think>", "</think>"),
)


def find_thinking(template: str) -> Thinking | None:
    """The first known tags that a template mentions."""
    if "<asr_text>" in template:  # Qwen3-ASR names the language that it hears, and then writes
        return Thinking("language", "<asr_text>")
    named = (t for t in _KNOWN if t.open in template or (t.close in template and not t.section))
    return next(named, None)
